import dataclasses
import json

import pytest

from kvcluster import Rank, Request
from tests.builders import (
    BLOCK,
    eventually,
    fresh_request,
    full,
    model_with,
    random_kv,
    recurrent,
    saved_prompt,
)
from tests.in_process import room_for


@pytest.fixture
def explain(command, tmp_path):
    def explain(cluster, request, *flags):
        line = {"tokens": list(request.tokens), "salt": request.salt, "lora": request.lora}
        (tmp_path / "requests").write_text(json.dumps(line))
        done = command("explain", tmp_path / "requests", *address(cluster), "--json", *flags)
        assert done.status == 0, done.err
        return json.loads(done.out)

    return explain


def address(cluster):
    return "--name", cluster.name, "--redis-url", cluster.redis_url


def gist(answer):
    return answer["cached_tokens"], answer["missing_block"], answer["reason"]


def test_what_the_request_itself_explains(start, explain):
    cluster = start(nodes=1)
    plain = Request(list(range(4 * BLOCK + 1)))
    assert gist(explain(cluster, plain)) == (0, None, "no_workers")
    worker = cluster.attach("a", node=0)
    worker.save(plain, random_kv(worker, 4 * BLOCK))

    assert gist(explain(cluster, plain)) == (64, None, "complete")
    edited = Request([*plain.tokens[:40], 999, *plain.tokens[41:]])
    assert gist(explain(cluster, edited)) == (32, 2, "unknown")
    assert gist(explain(cluster, Request(plain.tokens[:BLOCK]))) == (0, None, "too_short")
    assert gist(explain(cluster, Request([5000] * 40))) == (0, None, "uncacheable")
    for field in ("salt", "lora"):
        changed = dataclasses.replace(plain, **{field: "ab" * 32})
        assert gist(explain(cluster, changed)) == (0, 0, field)

    cluster.attach("b", node=0, weights="v2")
    answer = explain(cluster, plain, "--worker", "b")
    assert gist(answer) == (0, 0, "other_engine")
    assert answer["detail"].endswith("differs in weights")
    assert gist(explain(cluster, plain)) == (64, None, "complete")


def test_a_shard_recalls_why_a_block_went(start, explain):
    cluster = start(nodes=1, pool_bytes=room_for(6))
    worker = cluster.attach("a", node=0)
    first, _ = saved_prompt(worker, 4)
    second, _ = saved_prompt(worker, 4)
    answer = explain(cluster, first)
    assert gist(answer) == (32, 2, "evicted")
    assert answer["detail"].startswith("node0-cpu0 evicted it")
    cluster.invalidate(salt=second.salt)
    assert gist(explain(cluster, second)) == (0, 0, "invalidated")


def test_a_rank_that_saved_less_is_named(start, explain):
    cluster, request = start(tensor_parallel=2), fresh_request(4 * BLOCK + 1)
    ranks = [cluster.attach("a", node=n, rank=Rank(tp=2, tp_rank=n)) for n in (0, 1)]
    for rank, num_blocks in zip(ranks, (4, 3), strict=True):
        rank.save(request, random_kv(rank, num_blocks * BLOCK))
    answer = explain(cluster, request)
    assert gist(answer) == (48, 3, "partial")
    assert answer["detail"].endswith("rank 1")


def test_attention_pages_without_a_state(start, explain):
    cluster = start(nodes=1, model=model_with(full(0), recurrent(1)))
    worker, request = cluster.attach("a", node=0), fresh_request(6 * BLOCK + 1)
    for tokens in (2 * BLOCK, 6 * BLOCK):
        worker.save(request, random_kv(worker, tokens), tokens=tokens)
    shorter = dataclasses.replace(request, tokens=request.tokens[: 5 * BLOCK + 1])
    assert gist(explain(cluster, shorter)) == (32, 2, "no_boundary")


def test_a_lost_shard_is_told_until_its_entries_are_swept(start, explain, monkeypatch):
    monkeypatch.setattr("kvcluster.index.sweeper.Sweeper.step", lambda *_: None)
    cluster = start()
    cluster.attach("b", node=1)
    with cluster.attach("a", node=0) as worker:
        request, _ = saved_prompt(worker, 2)
    cluster.stop(0)
    eventually(lambda: len(cluster.status()["shards"]) == 1)
    assert gist(explain(cluster, request)) == (0, 0, "shard_lost")


def test_a_bad_line_does_not_stop_the_rest_but_a_wrong_worker_does(start, command, tmp_path):
    cluster, path = start(nodes=1), tmp_path / "requests"
    cluster.attach("a", node=0)
    path.write_text(f"{{\n\n{json.dumps({'tokens': [1] * 40})}\n")
    first, second, _ = command("explain", path, *address(cluster)).out.splitlines()
    assert first.startswith("Line 1: expected one JSON object")
    assert second == "Line 3: 0 of 40 tokens are cached. Block 0 is the first missing."
    done = command("explain", path, *address(cluster), "--worker", "z")
    assert (done.status, done.err) == (1, "kvcluster: no live worker is named 'z'; live: a\n")
