"""Engines and clusters that come and go, and the connector's modes."""

import json

from tests.builders import eventually
from tests.vllm_engine import interference
from tests.vllm_engine.engines import BLOCK, counters, forget
from tests.vllm_engine.families import write_model
from tests.vllm_engine.models import assert_same, fresh_prompt


def test_the_cache_outlives_an_engine_but_not_its_weights(two_nodes, start, tmp_path):
    model, prompt = write_model(tmp_path), fresh_prompt(4 * BLOCK + 1)
    with two_nodes() as cluster:
        with start(model, "a", 0) as first:
            first.await_attachment(cluster)
            cold = first.ask(prompt)
        old = start(model, "a", 0, layer_wise=True)
        answer = old.ask(prompt)
        assert answer.cached == 4 * BLOCK
        assert_same(answer, cold)

        write_model(tmp_path, seed=1)
        new = start(model, "b", 1)
        new.await_attachment(cluster)
        changed = new.ask(prompt)
        assert changed.cached == 0
        assert changed.tokens != cold.tokens
        for engine, expected in ((old, cold), (new, changed)):
            engine.call(forget)
            answer = engine.ask(prompt)
            assert answer.cached == 4 * BLOCK
            assert_same(answer, expected)

        assert "failed_loads" not in old.call(counters)

        # Layer 0 lands and is computed on, and then layer 1 fails.
        for failures, is_aborted in enumerate((False, True), 1):
            old.ask(prompt := fresh_prompt(4 * BLOCK + 1))
            longer = prompt + fresh_prompt(BLOCK)
            cold = old.ask(longer, salt="cold")
            old.call(forget)
            old.call(interference.fail_one_copy, "full", after=1)
            if is_aborted:
                old.call(interference.abort_after_a_failed_step, longer)
            assert_same(old.ask(longer), cold)
            old.call(forget)
            answer = old.ask(longer)
            assert (answer.cached, old.call(counters)["failed_loads"]) == (5 * BLOCK, failures)
            assert_same(answer, cold)


def test_engines_serve_before_the_cluster_is_up_and_keep_to_their_roles(two_nodes, start, llama):
    saver = start(llama, "saver", 0, role="kv_producer", policy="fail")
    loader = start(llama, "loader", 1, role="kv_consumer", max_hit_ratio=0.5)
    early = fresh_prompt(2 * BLOCK + 1)
    assert_same(saver.ask(early), loader.ask(early))
    assert "kvcluster: set kv_load_failure_policy" in saver.log()
    assert "kvcluster: set " not in loader.log()

    for outages in (1, 2):
        eventually(lambda: "is unavailable" in loader.log().rpartition("available again")[2])
        with two_nodes() as cluster:
            saver.await_attachment(cluster), loader.await_attachment(cluster)
            eventually(lambda n=outages: loader.log().count("available again") == n)

            def half_is_loaded():
                cold = saver.ask(prompt := fresh_prompt(6 * BLOCK + 1))
                assert_same(answer := loader.ask(prompt), cold)
                return answer.cached == 3 * BLOCK

            eventually(half_is_loaded)
            saver.ask(early)
            saver.call(forget)
            assert saver.ask(early).cached == 0
            eventually(lambda: loader.call(forget) or loader.ask(early).cached == BLOCK)
    assert "saves" not in loader.call(counters)
    assert "loaded_tokens" not in saver.call(counters)


def observed(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler.connector._observer.counters.snapshot()


def test_observing_counts_and_records_with_no_cluster(start, llama, tmp_path):
    engine = start(llama, "a", 0, observe_only=True, trace=str(tmp_path / "trace.jsonl"))
    shared = fresh_prompt(512 + BLOCK)
    for salt in (None, None, "other"):
        engine.ask(shared + fresh_prompt(9), salt=salt)
    assert engine.call(observed) == {"prompt_tokens": 3 * 553, "would_hit_tokens": 512 + BLOCK}
    lines = [json.loads(each) for each in (tmp_path / "trace.jsonl").read_text().splitlines()]
    assert [(each["input_length"], each["output_length"]) for each in lines] == [(553, 4)] * 3
    assert lines[0]["hash_ids"] == lines[1]["hash_ids"] != lines[2]["hash_ids"]
    assert "unavailable" not in engine.log()
