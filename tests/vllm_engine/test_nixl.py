"""The manual's prefill/decode set-up, with real NIXL beside the connector."""

import functools
import json
import os
import re
from pathlib import Path

import pytest

from benchmarks.vllm_server import free_port
from kvcluster import Request
from tests.builders import eventually
from tests.vllm_engine.engines import BLOCK, counters, generate, settle, used_blocks
from tests.vllm_engine.models import assert_same, fresh_prompt

MANUAL = Path(__file__).parents[2] / "docs/vllm.md"


def as_in_the_manual(ours, *, is_reversed):
    section = MANUAL.read_text().partition("## Prefill and decode")[2]
    config = json.loads(re.search(r"--kv-transfer-config '(.*?)'", section, re.S)[1])
    nixl, documented = children = config["kv_connector_extra_config"]["connectors"]
    nixl["kv_buffer_device"] = "cpu"
    documented["kv_connector_extra_config"] = ours["kv_connector_extra_config"]
    if is_reversed:
        children.reverse()
    return config


def use_port(port):
    os.environ |= {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port), "UCX_TLS": "tcp,self"}


def prefill(llm, prompt):
    """As a proxy does. Returns the cached tokens, and what tells a decoder where the KV is."""
    from vllm import SamplingParams

    extra = {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}
    one_token = SamplingParams(max_tokens=1, detokenize=False, extra_args=extra)
    (output,) = llm.generate({"prompt_token_ids": prompt}, one_token, use_tqdm=False)
    return output.num_cached_tokens, output.kv_transfer_params


def decode(llm, prompt, max_tokens, where):
    """Also counts the tokens that it computes, since it reports the prefiller's cached tokens."""
    counts, model = [], llm.apply_model(lambda model: model.model.norm)[0]
    with model.register_forward_hook(lambda _, inputs, __: counts.append(len(inputs[0]))):
        extra = {"kv_transfer_params": where}
        return generate(llm, [prompt], max_tokens=max_tokens, extra=extra)[0], sum(counts)


@pytest.mark.parametrize("is_reversed", [False, True], ids=["nixl_first", "kvcluster_first"])
def test_the_prefiller_hits_what_the_decoder_generated(two_nodes, start, llama, is_reversed):
    wrap = functools.partial(as_in_the_manual, is_reversed=is_reversed)
    with two_nodes() as cluster:
        prefiller, decoder = (
            start(llama, name, node, prepare=[functools.partial(use_port, free_port())], wrap=wrap)
            for node, name in enumerate(("prefiller", "decoder"))
        )
        prefiller.await_attachment(cluster), decoder.await_attachment(cluster)

        def take_turn(prompt, max_tokens):
            cached, where = prefiller.call(prefill, prompt)
            answer, num_computed = decoder.call(decode, prompt, max_tokens, where)
            prefiller.call(settle)
            assert 0 < num_computed < BLOCK
            assert_same(answer, decoder.ask(prompt, max_tokens=max_tokens, salt="cold"))
            return cached, answer.tokens

        first = fresh_prompt(3 * BLOCK - 4)
        cached, generated = take_turn(first, 8)
        assert cached == 0
        assert is_reversed or "loaded_tokens" not in decoder.call(counters)

        second = first + generated + fresh_prompt(5)
        eventually(lambda: cluster.lookup(Request(second)).tokens == 3 * BLOCK)
        assert take_turn(second, 2)[0] == 3 * BLOCK
        assert prefiller.call(counters)["loaded_tokens"] == BLOCK
        assert prefiller.call(used_blocks) == decoder.call(used_blocks) == 0
