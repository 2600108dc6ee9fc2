"""A prefix outlives its engine, the shards, Ray and Redis."""

from unittest import mock

from tests.vllm_engine.engines import BLOCK, core, generate, ours
from tests.vllm_engine.hits import answer_with_pages
from tests.vllm_engine.models import assert_same, fresh_prompt

HIT = 9 * BLOCK


def answer_with_sources(llm, prompt):
    connector, sources = ours(core(llm).scheduler.connector), []
    report = connector.get_external_cache_hit_sources

    def recording(*arguments):
        sources.append(report(*arguments))
        return sources[-1]

    with mock.patch.object(connector, "get_external_cache_hit_sources", recording):
        return *answer_with_pages(llm, prompt, HIT), sources


def test_a_prefix_survives_a_restart_of_everything(two_nodes, start, llama, tmp_path):
    disk, prompt = {"disk_path": tmp_path, "disk_size": "64MiB"}, fresh_prompt(HIT + 5)
    with two_nodes(disk=disk) as cluster, start(llama, "a", 0) as first:
        first.await_attachment(cluster)
        first.call(generate, [prompt])
        expected, pages = first.call(answer_with_pages, prompt, HIT)
    with two_nodes(disk=disk) as cluster:
        for (name, node), source in {("a", 0): "disk", ("b", 1): "p2p"}.items():
            (engine := start(llama, name, node, {"disable_log_stats": False})).await_attachment(
                cluster
            )
            answer, loaded, sources = engine.call(answer_with_sources, prompt)
            assert (answer.cached, loaded, sources) == (HIT, pages, [{source: HIT}])
            assert_same(answer, expected)
