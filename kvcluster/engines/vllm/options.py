"""The connector's settings, and the engine settings that it refuses."""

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
    if options.layer_wise and transfer.kv_load_failure_policy != "recompute":
        raise ConfigError('layer_wise needs kv_load_failure_policy "recompute"')
    _require_servable(vllm_config)
    name, parallel = options.name or f"vllm-{transfer.engine_id}", vllm_config.parallel_config
    if options.name and parallel.data_parallel_size > 1:
        name = f"{name}-dp{parallel.data_parallel_index}"
    return options.model_copy(update={"name": name})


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
