"""Beside another connector whose load fails."""

import pytest

from tests.vllm_engine.cpu_workers import keep_weights_visible
from tests.vllm_engine.engines import BLOCK, forget, generate, used_blocks
from tests.vllm_engine.families import write_model
from tests.vllm_engine.interference import reload_weights, reset
from tests.vllm_engine.models import assert_same, fresh_prompt
from tests.vllm_engine.other_connectors import CLAIMED, after_a_failing_one, fail_to_load


@pytest.fixture(
    scope="module",
    params=[pytest.param(False, marks=pytest.mark.every_release), True],
    ids=["in_step", "async_scheduling"],
)
def engines(two_nodes, start_shared, llama, request):
    with two_nodes() as cluster:
        settings = {"async_scheduling": request.param}
        a = start_shared(llama, "a", 0, settings, [keep_weights_visible], wrap=after_a_failing_one)
        b = start_shared(llama, "b", 1, prepare=[keep_weights_visible])
        with a, b:
            a.await_attachment(cluster), b.await_attachment(cluster)
            yield a, b


@pytest.mark.parametrize("blocks", [3, 9], ids=["one_chunk", "three_chunks"])
def test_nothing_that_was_built_on_a_failed_load_is_stored(engines, blocks):
    (a, b), prompt = engines, fresh_prompt(blocks * BLOCK + 1)
    sharing = prompt[: CLAIMED + BLOCK] + fresh_prompt(BLOCK + 1)  # it hits a's own bad blocks
    bystander = fresh_prompt(BLOCK + 1)
    prompts = [prompt, sharing, bystander]
    colds = [b.ask(each, salt="cold") for each in prompts]
    a.call(fail_to_load, prompt)
    a.call(generate, prompts)
    assert a.call(used_blocks) == 0
    for each, cold in zip(prompts, colds, strict=True):
        assert_same(b.ask(each), cold)


def test_the_engine_saves_and_loads_after_such_a_failure(engines):
    (a, _), prompt = engines, fresh_prompt(4 * BLOCK + 1)
    a.call(fail_to_load, prompt)
    a.ask(prompt)
    a.call(forget)
    cold = a.ask(prompt)
    a.call(forget)
    for engine in engines:
        assert_same(answer := engine.ask(prompt), cold)
        assert answer.cached == 4 * BLOCK


def test_new_weights_are_saved_only_once_the_other_connector_is_reset(engines, tmp_path):
    def hit_after_a_reset():
        a.ask(prompt := fresh_prompt(BLOCK + 1))
        a.call(forget)
        return a.ask(prompt).cached

    a, _ = engines
    a.call(reload_weights, write_model(tmp_path, seed=1))
    a.call(forget)
    assert hit_after_a_reset() == 0
    assert "reset_prefix_cache(reset_connector=True)" in a.log()
    a.call(reset)
    assert hit_after_a_reset() == BLOCK
