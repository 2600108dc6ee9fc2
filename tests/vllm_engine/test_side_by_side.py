"""Engines of other tensor-parallel sizes, models and releases, all on one deployment."""

import json
import os
from pathlib import Path

import pytest

from benchmarks.vllm_server import Server
from benchmarks.vllm_traffic import forget as forget_on
from kvcluster import Request
from kvcluster.engines.vllm.releases.engine import RELEASE
from tests.builders import eventually
from tests.vllm_engine.engines import BLOCK, SERVER, forget, transfer_config
from tests.vllm_engine.families import FAMILIES, write_model
from tests.vllm_engine.models import assert_same, fresh_prompt

pytestmark = pytest.mark.skipif(RELEASE < (0, 36), reason="earlier releases give no head axis")
HIT = 3 * BLOCK


@pytest.fixture(scope="module")
def cluster(two_nodes):
    with two_nodes(placement={"shards_per_node": 2}) as running:
        yield running


def write(family, folder):
    if family == "one_kv_head":  # so both ranks hold it
        return write_model(folder, num_key_value_heads=1), {}
    return FAMILIES[family].write(folder)


@pytest.mark.parametrize("family", ["lfm2", "one_kv_head", "deepseek_v3"])
def test_each_tensor_parallel_size_hits_the_others_prefix(cluster, start, tmp_path, family):
    model, settings = write(family, tmp_path)
    engines = [
        start(model, f"{family}-{tp}", tp - 1, settings | {"tensor_parallel_size": tp})
        for tp in (1, 2)
    ]
    for engine in engines:
        engine.await_attachment(cluster)
    for saver, loader in (engines, engines[::-1]):
        prompt = fresh_prompt(HIT + 5)
        saver.ask(prompt, max_tokens=2)
        own = saver.ask(prompt, max_tokens=2)
        eventually(
            lambda p=prompt, e=loader: cluster.lookup(Request(p), worker=e.name).tokens == HIT
        )
        answer = loader.ask(prompt, max_tokens=2)
        assert answer.cached == HIT
        assert_same(answer, own)


def test_two_releases_serve_side_by_side_and_keep_to_their_own_pages(cluster, start, llama, logs):
    release = Path(__file__).parents[2] / ".venv-vllm/releases/0.34"
    variables = {"PYTHONPATH": f"{release}:{os.environ['PYTHONPATH']}", "VLLM_SERVER_DEV_MODE": "1"}
    flags = [
        *(str(llama), "--skip-tokenizer-init", "--dtype=float32", "--enforce-eager"),
        *(f"--block-size={BLOCK}", "--kv-cache-memory-bytes=16M", "--max-num-seqs=2"),
        "--enable-prompt-tokens-details",
        f"--kv-transfer-config={json.dumps(transfer_config(name='old', node=0))}",
    ]

    def cached_by_old(prompt):
        forget_on(old)
        reply = old.post("completions", {"prompt": prompt, "max_tokens": 1})
        return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    def cached_by_new(prompt):
        new.call(forget)
        return new.ask(prompt).cached

    with Server(flags, next(logs), env=os.environ | variables, module=SERVER) as old:
        new, prompt = start(llama, "new", 0), fresh_prompt(HIT + 5)
        new.await_attachment(cluster)
        with old.wait().open("version") as reply:
            assert json.load(reply)["version"].startswith("0.34")
        assert cached_by_old(prompt) == 0
        eventually(lambda: cluster.lookup(Request(prompt), worker="old").tokens == HIT)
        assert [cached_by_new(prompt), cached_by_new(prompt), cached_by_old(prompt)] == [
            0,
            HIT,
            HIT,
        ]
