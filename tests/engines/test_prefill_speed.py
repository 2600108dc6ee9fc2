import pytest

from kvcluster.client.worker import Worker
from tests.builders import BLOCK, eventually
from tests.engines.models import EXACT, build_model, fresh_prompt


@pytest.mark.parametrize("layer_wise", [False, True])
def test_a_long_prefill_reports_the_tokens_computed(cluster, attached, monkeypatch, layer_wise):
    reported, report = [], Worker.report_prefill

    def spy(worker, tokens, seconds):
        reported.append(tokens)
        report(worker, tokens, seconds)

    monkeypatch.setattr(Worker, "report_prefill", spy)
    cached, ids = attached(build_model(), layer_wise=layer_wise), fresh_prompt(20 * BLOCK + 5)
    for prompt in (ids[:, : 9 * BLOCK + 1], ids, ids):
        cached.generate(prompt, **EXACT)
    assert reported == [9 * BLOCK + 1, 11 * BLOCK + 5]
    [worker] = cluster.status()["workers"]
    eventually(lambda: worker["name"] in cluster.status()["shards"][0]["prefill_tokens_per_s"])
