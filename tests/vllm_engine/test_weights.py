"""Weights that are replaced in a running engine, with and without a word to vLLM's caches."""

import pytest

from tests.vllm_engine import cpu_workers, interference
from tests.vllm_engine.engines import BLOCK, finish, forget, scheduler_half, submit
from tests.vllm_engine.families import write_model
from tests.vllm_engine.interference import reload_weights, sleep_and_wake
from tests.vllm_engine.models import assert_same, fresh_prompt

HIT = 2 * BLOCK


@pytest.fixture(scope="module")
def running(two_nodes, start_shared, llama):
    with two_nodes() as cluster:
        prepare = [cpu_workers.keep_weights_visible]
        pair = [start_shared(llama, name, node, prepare=prepare) for node, name in enumerate("ab")]
        for engine in pair:
            engine.await_attachment(cluster)
        yield pair


@pytest.fixture
def engines(running, llama):
    """Each test leaves them with their first weights, under which they must share again."""
    yield running
    for engine in running:
        engine.call(reload_weights, llama)
        engine.call(forget)
    running[0].ask(prompt := fresh_prompt(HIT + 1))
    assert running[1].ask(prompt).cached == HIT


@pytest.fixture(scope="module")
def update(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("update"), seed=1)


def assert_computed_afresh(engine, prompt):
    answer = engine.ask(prompt)
    assert answer.cached == 0
    return answer


def edit_in_place(llm):
    """As a trainer's own code does, through none of vLLM's calls."""

    def edit(model):
        for weight in model.parameters():
            weight.data *= 1.05

    llm.apply_model(edit)


def edit_one_number(llm):
    def edit(model):
        model.model.layers[0].self_attn.qkv_proj.weight.data[-1, -2] += 1

    llm.apply_model(edit)


@pytest.mark.every_release
@pytest.mark.parametrize("change", [reload_weights, edit_in_place, edit_one_number])
def test_one_updated_replica_neither_takes_nor_gives_stale_kv(engines, update, change):
    (a, b), before, after = engines, fresh_prompt(HIT + 1), fresh_prompt(HIT + 1)
    old = b.ask(before)
    a.call(change, *[update] * (change is reload_weights))
    a.call(forget)
    assert assert_computed_afresh(a, before) != old
    assert a.ask(after) != assert_computed_afresh(b, after)
    for engine in engines:
        own = engine.ask(after)
        engine.call(forget)
        assert engine.ask(after) == own


def test_replicas_with_the_same_new_weights_share_again(engines, update):
    (a, b), prompt = engines, fresh_prompt(HIT + 1)
    old = a.ask(prompt)
    for engine in engines:
        engine.call(reload_weights, update)
        engine.call(forget)
    new, shared = assert_computed_afresh(a, prompt), b.ask(prompt)
    assert new.logprobs != old.logprobs
    assert shared.cached == HIT
    assert_same(shared, new)


@pytest.mark.parametrize("change", [reload_weights, edit_in_place])
def test_an_update_with_no_reset_stores_nothing_of_the_mixed_cache(engines, update, change):
    """Engine a's own prefix cache still has the old weights' KV, and builds on it."""
    (a, b), prompt = engines, fresh_prompt(2 * HIT + 1)
    a.ask(prompt[: HIT + 1])
    a.call(change, *[update] * (change is reload_weights))
    assert a.ask(prompt).cached == HIT
    assert b.ask(prompt).cached == HIT
    assert "saves nothing until reset_prefix_cache" in a.log()

    b.call(change, *[update] * (change is reload_weights))
    b.call(forget)
    assert_computed_afresh(b, prompt)


def update_in_mid_request(llm, prompt, folder):
    submit(llm, [prompt], max_tokens=BLOCK)
    (tracked,) = scheduler_half(llm)._tracked.values()
    while tracked.request.num_output_tokens < 2:
        llm.llm_engine.step()
    reload_weights(llm, folder)
    return finish(llm)[0]


def test_a_request_that_spans_an_update_stores_no_later_block(engines, update):
    (a, b), prompt = engines, fresh_prompt(HIT + 5)
    turn = prompt + a.call(update_in_mid_request, prompt, update).tokens
    assert b.ask(turn).cached <= HIT
    b.call(reload_weights, update)
    b.call(forget)
    assert_computed_afresh(b, turn)


@pytest.mark.every_release
@pytest.mark.parametrize("event", [forget, sleep_and_wake])
def test_unchanged_weights_keep_their_hits(engines, event):
    (a, b), before, after = engines, fresh_prompt(HIT + 1), fresh_prompt(HIT + 1)
    a.ask(before)
    a.call(event)
    a.ask(after)
    assert (a.ask(before).cached, b.ask(after).cached) == (HIT, HIT)


def test_a_reset_of_the_connector_starts_one_replica_cold(engines, update):
    (a, b), prompt = engines, fresh_prompt(HIT + 1)
    a.ask(prompt)
    a.call(interference.reset)
    assert_computed_afresh(a, prompt)
    assert b.ask(prompt).cached == HIT
    a.call(reload_weights, update)  # only other weights end its own version
    a.call(forget)
    a.ask(prompt)
