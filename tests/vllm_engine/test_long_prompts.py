"""Hits that are larger than the pool, and what a load waits for."""

from unittest import mock

import pytest

from kvcluster import Request
from tests.builders import eventually
from tests.vllm_engine.engines import BLOCK, core, counters, finish, generate, submit
from tests.vllm_engine.models import assert_same, fresh_prompt

BLOCKS = 24


@pytest.fixture(scope="module")
def cluster(two_nodes):
    with two_nodes("256KiB", host_size="64MiB") as running:
        yield running


@pytest.fixture(scope="module")
def engines(cluster, start_shared, llama):
    pair = [start_shared(llama, name, node) for node, name in enumerate("ab")]
    for engine in pair:
        engine.await_attachment(cluster)
    return pair


def test_four_hits_larger_than_the_pool_load_whole_from_another_node(cluster, engines):
    (a, b), prompts = engines, [fresh_prompt(BLOCKS * BLOCK + 5) for _ in range(4)]
    a.call(generate, prompts)
    own = a.call(generate, prompts)
    eventually(lambda: all(listed(cluster, prompt) == BLOCKS * BLOCK for prompt in prompts))
    other = b.call(generate, prompts)
    assert [answer.cached for answer in other] == [BLOCKS * BLOCK] * 4
    for answer, expected in zip(other, own, strict=True):
        assert_same(answer, expected)
    assert "failed_loads" not in b.call(counters)

    def bytes_in_a_hit():
        return cluster.status()["shards"][1]["counters"].get("pulled_bytes.tcp", 0) // 4

    eventually(lambda: bytes_in_a_hit() > 2 * cluster.status()["shards"][1]["pool_bytes"])


def listed(cluster, prompt):
    return cluster.lookup(Request(prompt)).tokens


def forwards_that_a_load_waits_for(llm, running, hit):
    """Returns how many forward passes a load's mark follows, and how many had been queued when
    the load started. A mark stands for a CUDA event, which a CPU engine has no use for."""
    from kvcluster.engines.vllm import worker_half

    forwards, seen = [], []
    model = core(llm).model_executor.driver_worker.worker.model_runner.model
    hook = model.register_forward_hook(lambda *_: forwards.append(None))
    submit_work = worker_half.WorkerHalf._submit

    def watched(half, threads, after, *rest):
        if threads is half._loaders:
            seen.append((after, len(forwards)))
        return submit_work(half, threads, after, *rest)

    def mark(_):
        return len(forwards)

    with (
        hook,
        mock.patch.object(worker_half, "mark", mark),
        mock.patch.object(worker_half.WorkerHalf, "_submit", watched),
    ):
        submit(llm, [running], max_tokens=100)
        eventually(lambda: llm.llm_engine.step() or forwards)
        submit(llm, [hit])
        finish(llm)
    return seen


def test_a_load_does_not_wait_for_the_forward_pass_of_its_own_step(cluster, engines):
    (a, b), prompt = engines, fresh_prompt(4 * BLOCK + 1)
    a.ask(prompt)
    eventually(lambda: listed(cluster, prompt) == 4 * BLOCK)
    ((awaited, queued),) = b.call(forwards_that_a_load_waits_for, fresh_prompt(3), prompt)
    assert awaited == queued - 1
