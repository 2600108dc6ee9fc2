"""The connector's settings, and the engine settings that it refuses."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from kvcluster.config.schema import checked_index_url, checked_name
from kvcluster.errors import ConfigError

_SPECULATION_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")


class Options(BaseModel):
    """`kv_connector_extra_config`."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    deployment: Annotated[str, AfterValidator(checked_name)] | None = None
    redis_url: Annotated[str, AfterValidator(checked_index_url)] | None = Field(None, repr=False)
    name: Annotated[str, Field(min_length=1)] | None = None
    node: int | None = None
    endpoint: str | None = None
    labels: dict[str, str] = {}
    weights: Annotated[str, Field(min_length=1)] | None = None
    layer_wise: bool = False
    observe_only: bool = False
    trace: str | None = None
    max_hit_ratio: Annotated[float, Field(ge=0, le=1)] = 1.0


def read_options(vllm_config: Any) -> Options:
    """With the worker's name filled in. Raises `ConfigError`, naming the setting at fault."""
    transfer = vllm_config.kv_transfer_config
    try:
        options = Options.model_validate(transfer.kv_connector_extra_config)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise ConfigError(f"kv_connector_extra_config: {'; '.join(problems)}") from None
    if options.trace and not options.observe_only:
        raise ConfigError("kv_connector_extra_config: trace needs observe_only")
    if options.layer_wise:
        _require_restartable(vllm_config)
    if transfer.is_kv_producer and not options.observe_only:
        _require_idle_steps(vllm_config)
    _require_servable(vllm_config)
    name, parallel = options.name or f"vllm-{transfer.engine_id}", vllm_config.parallel_config
    # Not by data_parallel_size, which each replica of a dense model sees as 1.
    if options.name and transfer.engine_id.endswith(f"_dp{parallel.data_parallel_index}"):
        name = f"{name}-dp{parallel.data_parallel_index}"
    return options.model_copy(update={"name": name})


def _require_restartable(vllm_config: Any) -> None:
    """A layer can fail after others were computed on, and nothing may outlive that step."""
    if vllm_config.kv_transfer_config.kv_load_failure_policy != "recompute":
        raise ConfigError('layer_wise needs kv_load_failure_policy "recompute"')
    if vllm_config.scheduler_config.async_scheduling:
        raise ConfigError("layer_wise needs --no-async-scheduling, to take back a failed step")
    if vllm_config.parallel_config.tensor_parallel_size > 1:
        raise ConfigError("layer_wise needs tensor_parallel_size 1: a rank's failure taints all")


def _require_idle_steps(vllm_config: Any) -> None:
    in_process = os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0"
    if in_process and vllm_config.model_config.enable_sleep_mode:
        raise ConfigError(
            "enable_sleep_mode needs VLLM_ENABLE_V1_MULTIPROCESSING=1 or kv_role kv_consumer: "
            "an idle engine must take steps to end its saves"
        )


def _require_servable(vllm_config: Any) -> None:
    parallel = vllm_config.parallel_config
    for axis in ("pipeline", "decode_context", "prefill_context"):
        if getattr(parallel, f"{axis}_parallel_size") > 1:
            raise ConfigError(
                f"the kvcluster connector does not serve {axis}_parallel_size above 1"
            )
    speculative = vllm_config.speculative_config
    if speculative and speculative.method not in _SPECULATION_WITHOUT_KV:
        raise ConfigError(
            f"the kvcluster connector does not serve speculative_config's method "
            f"{speculative.method!r}: a draft model's KV is not keyed"
        )
    if getattr(vllm_config.cache_config, "calculate_kv_scales", False):
        raise ConfigError("calculate_kv_scales makes KV depend on the engine's first request")
