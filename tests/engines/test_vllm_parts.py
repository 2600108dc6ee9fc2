"""The connector's parts that need no vLLM. tests/vllm_engine has the rest."""

from types import SimpleNamespace as Fields

import pytest

from kvcluster.engines.vllm.identity import identify_weights
from kvcluster.engines.vllm.options import read_options
from kvcluster.engines.vllm.prefills import Prefills
from kvcluster.errors import ConfigError
from tests.builders import Clock


def vllm_config(options=None, policy="recompute", speculation=None, is_async=False, **parallel):
    sizes = dict.fromkeys(("pipeline", "decode_context", "prefill_context", "tensor"), 1) | parallel
    return Fields(
        kv_transfer_config=Fields(
            kv_connector_extra_config=options or {},
            kv_load_failure_policy=policy,
            engine_id="7_dp1",
            is_kv_producer=True,
        ),
        parallel_config=Fields(
            data_parallel_index=1, **{f"{axis}_parallel_size": n for axis, n in sizes.items()}
        ),
        speculative_config=speculation and Fields(method=speculation),
        cache_config=Fields(),
        scheduler_config=Fields(async_scheduling=is_async),
        model_config=Fields(enable_sleep_mode=True),
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (vllm_config({"layerwise": True}), "layerwise"),
        (vllm_config({"max_hit_ratio": 2}), "max_hit_ratio"),
        (vllm_config({"trace": "file"}), "trace needs observe_only"),
        (vllm_config({"layer_wise": True}, policy="fail"), "kv_load_failure_policy"),
        (vllm_config({"layer_wise": True}, is_async=True), "--no-async-scheduling"),
        (vllm_config({"layer_wise": True}, tensor=2), "tensor_parallel_size"),
        (vllm_config(pipeline=2), "pipeline_parallel_size"),
        (vllm_config(decode_context=2), "decode_context_parallel_size"),
        (vllm_config(speculation="eagle"), "'eagle'"),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(config, cause):
    with pytest.raises(ConfigError, match=cause):
        read_options(config)


def test_each_replica_has_a_name_of_its_own():
    assert read_options(vllm_config(speculation="ngram")).name == "vllm-7_dp1"
    assert read_options(vllm_config({"name": "a"})).name == "a-dp1"


def test_an_engine_that_could_not_go_to_sleep_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    with pytest.raises(ConfigError, match="enable_sleep_mode"):
        read_options(vllm_config())


def test_weights_that_can_be_replaced_in_place_are_never_shared():
    assert identify_weights(Fields(weight_transfer_config=None), "v1") == "v1"
    assert identify_weights(Fields(weight_transfer_config=Fields()), "v1") is None


def test_a_prefill_is_timed_with_all_that_shared_its_steps():
    def request(name, computed, outputs=0):
        return Fields(
            request_id=name,
            num_prompt_tokens=100,
            num_computed_tokens=computed,
            num_output_tokens=outputs,
        )

    prefills = Prefills(clock := Clock())
    new, decoding, aborted = request("new", 0), request("old", 100, 1), request("aborted", 0)
    prefills.note_step([(new, 60), (decoding, 1), (aborted, 3)])
    prefills.end("aborted")
    clock.now, new.num_computed_tokens = 1.0, 60
    prefills.note_step([(new, 40), (decoding, 1)])
    new.num_computed_tokens = 100  # its next step is scheduled before this one's output is known
    prefills.note_step([(new, 1)])
    clock.now, new.num_output_tokens = 2.0, 1
    prefills.note_step([(new, 1)])
    assert (prefills.take_samples(), prefills.take_samples()) == ([(105, 2.0)], [])
