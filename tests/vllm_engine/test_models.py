"""Tensor parallelism, and models whose layers keep windows, latents or states."""

import pytest

from tests.vllm_engine import interference
from tests.vllm_engine.engines import BLOCK, Answer, counters, used_blocks
from tests.vllm_engine.models import assert_same, fresh_prompt, write_model


def test_two_ranks_on_the_other_node_reuse_a_prefix(two_nodes, start, llama):
    with two_nodes(placement={"shards_per_node": 2}) as cluster:
        prompt, second = fresh_prompt(5 * BLOCK + 3), fresh_prompt(2 * BLOCK + 1)
        faults = "tests.vllm_engine.interference.RankFaults"
        settings = {"tensor_parallel_size": 2, "worker_extension_cls": faults}
        # One at a time, since ranks wait for each other by spinning.
        with start(llama, "a", 0, settings) as a:
            a.await_attachment(cluster)
            cold, own, second_cold = a.ask(prompt), a.ask(prompt), a.ask(second)
        with start(llama, "b", 1, settings) as b:
            b.await_attachment(cluster)
            assert sorted(cluster.status()["workers"][-1]["shards"]) == ["node1-cpu0", "node1-cpu1"]
            other = b.ask(prompt)
            b.call(interference.fail_on_second_rank)
            assert b.ask(second) == second_cold
            assert b.call(counters)["failed_loads"] == 1
        assert (cold.cached, other.cached) == (0, 5 * BLOCK)
        assert_same(other, cold)
        assert other == own


@pytest.mark.parametrize(
    ("kind", "pages"), [("gemma3_text", "window"), ("lfm2", "state"), ("deepseek_v3", "mla")]
)
def test_the_other_node_resumes(two_nodes, start, tmp_path, kind, pages):
    model = write_model(tmp_path, kind)
    with two_nodes() as cluster:
        settings = {"prefix_cache_retention_interval": 4 * BLOCK} if pages == "state" else {}
        a, b = start(model, "a", 0, settings), start(model, "b", 1, settings)
        a.await_attachment(cluster), b.await_attachment(cluster)
        prompt = fresh_prompt(7 * BLOCK + 5)
        cold, own, other = a.ask(prompt, max_tokens=BLOCK), a.ask(prompt), b.ask(prompt)
        assert (cold.cached, own.cached, other.cached) == (0, 7 * BLOCK, 7 * BLOCK)
        assert other == own
        if pages == "mla":  # on a CPU, vLLM rounds a resumed MLA prefill otherwise
            assert other.tokens == cold.tokens[:4]
            read = (interference.prefix_bytes, fresh_prompt(3 * BLOCK + 1), 3 * BLOCK)
            computed, cached = a.call(*read)
            assert (cached, b.call(*read)) == (0, (computed, 3 * BLOCK))
            assert all(map(any, computed))
        else:
            assert_same(other, Answer(0, cold.tokens[:4], cold.logprobs[:4]))

        turn = prompt + cold.tokens + fresh_prompt(3)
        answer = b.ask(turn)
        assert answer.cached == 8 * BLOCK
        assert answer == a.ask(turn)
        if pages == "state":  # so engine a's answer came from vLLM's own blocks
            assert "loaded_tokens" not in a.call(counters)
        if pages == "window":  # for the others, vLLM's CPU decode disagrees with its own prefill
            assert_same(answer, a.ask(turn, salt="cold"))

        prompt = fresh_prompt(4 * BLOCK + 1)
        cold = a.ask(prompt)
        b.call(interference.fail_one_copy, pages)
        assert_same(b.ask(prompt), cold)
        assert (b.call(counters)["failed_loads"], b.call(used_blocks)) == (1, 0)
