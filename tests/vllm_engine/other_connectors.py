"""A second connector for a `MultiConnector`, and that connector's config."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from tests.vllm_engine.engines import BLOCK

CLAIMED = 2 * BLOCK
_failing = set()


def together(*children):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": list(children)},
    }


def after_a_failing_one(ours):
    failing = {"kv_connector": "FailingConnector", "kv_connector_module_path": __name__}
    return together(failing | {"kv_role": "kv_both"}, ours)


def fail_to_load(llm, prompt):
    """The next request that starts like this one is promised a load, which writes nothing."""
    _failing.add(tuple(prompt[:CLAIMED]))


@dataclass
class _Loads(base.KVConnectorMetadata):
    block_ids: list = field(default_factory=list)


class FailingConnector(base.KVConnectorBase_V1):
    """It loads synchronously, and reports the blocks of each load as bad, as vLLM asks."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._planned, self._failed = _Loads(), set()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_claimed = tuple(request.prompt_token_ids[:CLAIMED]) in _failing
        return (CLAIMED - num_computed_tokens) * is_claimed, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            _failing.remove(tuple(request.prompt_token_ids[:CLAIMED]))
            self._planned.block_ids += blocks.get_block_ids()[0][: CLAIMED // BLOCK]

    def build_connector_meta(self, scheduler_output):
        planned, self._planned = self._planned, _Loads()
        return planned

    def start_load_kv(self, forward_context, **kwargs):
        self._failed.update(self._get_connector_metadata().block_ids)

    def get_block_ids_with_load_errors(self):
        failed, self._failed = self._failed, set()
        return failed

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def wait_for_save(self):
        pass
