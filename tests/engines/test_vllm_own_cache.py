"""An engine's own cache, from its block pool to a route, on real shards and a double of the pool.

tests/vllm_engine/test_offline.py has the same under real vLLM.
"""

import hashlib
from types import SimpleNamespace as Fields

import pytest

from kvcluster import Rank, Request
from kvcluster.client.adapters import ClusterControls, WorkerControls
from kvcluster.engines.vllm import cache_reporter
from kvcluster.engines.vllm.cache_mirror import CacheMirror
from kvcluster.engines.vllm.cache_reporter import CacheReporter
from kvcluster.engines.vllm.requests import Adapters
from kvcluster.engines.vllm.tracked import Tracked
from kvcluster.errors import ConfigError, UnavailableError
from kvcluster.index.interface import TierKind
from kvcluster.index.spans import Span
from kvcluster.protocol.engine import CacheChanges
from kvcluster.shard import engine_caches
from tests.builders import BLOCK, eventually, random_kv
from tests.in_process import starting

PROMPT = [n % 97 for n in range(70 * BLOCK + 1)]  # more than one of the index's runs
WHOLE = 70 * BLOCK


class Engine:
    """Its hashes cover half a block each, as where vLLM's groups have shorter blocks."""

    def __init__(self, cluster, name="a", weights="v1"):
        self.weights, self.cached, self.events = weights, {}, []
        self.pool = Fields(
            hash_block_size=BLOCK // 2,
            num_gpu_blocks=400,
            cached_block_hash_to_block=Fields(_cache=self.cached),
            _emit_block_removed_events=self.events.extend,
        )
        self.mirror = CacheMirror(self.pool, 0, Adapters())
        self.reporter = CacheReporter(self.mirror, name, lambda: cluster, lambda: self.weights)

    def compute(self, tokens, seed=b""):
        """Returns the keys of its blocks."""
        ends = range(BLOCK // 2, len(tokens) + 1, BLOCK // 2)
        hashes = [hashlib.sha256(seed + bytes(tokens[:end])).digest() for end in ends]
        keys = [each + bytes(4) for each in hashes[1::2]]
        self.cached.update(dict.fromkeys(keys))
        request = Fields(
            block_hashes=hashes,
            all_token_ids=tokens,
            num_tokens=len(tokens),
            num_prompt_tokens=len(tokens),
            mm_features=[],
            **dict.fromkeys(["lora_request", "cache_salt", "prompt_embeds", "prompt_is_token_ids"]),
        )
        self.reporter.note_computed(Tracked(request))
        return keys

    def evict(self, keys):
        for key in keys:
            del self.cached[key]
            self.pool._emit_block_removed_events([key])


@pytest.fixture(autouse=True)
def _small_and_frequent_calls(monkeypatch):
    monkeypatch.setattr(cache_reporter, "_CALL_EVERY_S", 0)
    monkeypatch.setattr(cache_reporter, "_IDS_PER_CALL", 32)


@pytest.fixture
def shards(redis_server):
    with starting(redis_server.url) as start:
        yield start()


@pytest.fixture
def worker(shards):
    return shards.attach("a", node=0)


@pytest.fixture
def engine(shards, worker):
    return Engine(shards)


def credited(shards, name="a"):
    """A scheduler would count its own earlier routes too, so this forgets them."""
    shards._routing._router._recent._coming.clear()
    return {route.worker: route.local_tokens for route in shards.route(Request(PROMPT))}.get(name)


def expect(shards, engine, tokens):
    eventually(lambda: engine.reporter.report() or credited(shards) == tokens)


def num_listed(shards):
    """The first block's entries, under any tag."""
    hashes = ClusterControls(shards).hasher_of("a", "v1").hash(Request(PROMPT))
    _, [runs] = shards._directory.probe([Span.sampling(hashes, 1)])
    return sum(entry.tier is TierKind.ENGINE for run in runs for entry in run.entries)


def test_only_the_engine_itself_is_credited_and_only_in_a_route(shards, worker, engine):
    neighbour = shards.attach("b", node=0)
    engine.compute(PROMPT)
    expect(shards, engine, WHOLE)
    WorkerControls(worker).list_adapters({"sql": "0" * 64})  # which attaches it again
    eventually(lambda: shards.status()["workers"][0]["adapters"])
    assert (credited(shards), credited(shards, "b")) == (WHOLE, 0)
    request = Request(PROMPT)
    assert (shards.lookup(request).tokens, shards.lookup(request).holders) == (0, ())
    assert ClusterControls(shards).confirm(request, "a", "v1", WHOLE).tokens == 0
    assert neighbour.load(request, neighbour.empty_kv(len(PROMPT))) == 0


def test_it_leads_a_worker_whose_pool_has_as_much(shards, worker, engine):
    for each in (worker, shards.attach("b", node=1)):
        each.save(Request(PROMPT), random_kv(each, 8 * BLOCK), tokens=8 * BLOCK)
    other = Engine(shards, "b")
    other.compute(PROMPT[: 8 * BLOCK])
    turn = Request(PROMPT[: 8 * BLOCK + 1])

    def order():
        other.reporter.report()
        shards._routing._router._recent.__init__()
        return [each.worker for each in shards.route(turn)]

    eventually(lambda: order() == ["b", "a"])


def test_evictions_shorten_it_and_still_reach_vllms_events(shards, engine):
    keys = engine.compute(PROMPT)
    expect(shards, engine, WHOLE)
    engine.evict(keys[30:])
    engine.pool._emit_block_removed_events([keys[3]])  # one of two copies
    expect(shards, engine, 30 * BLOCK)
    assert engine.events == [*keys[30:], keys[3]]
    engine.evict(keys[10:11])
    expect(shards, engine, 10 * BLOCK)
    engine.compute(PROMPT)
    expect(shards, engine, WHOLE)


def test_blocks_that_went_before_they_were_listed_are_not(shards, engine):
    engine.evict(engine.compute(PROMPT)[5:])
    expect(shards, engine, 5 * BLOCK)


def test_no_eviction_is_lost_when_more_come_than_are_queued(shards, engine):
    keys = engine.compute(PROMPT)
    expect(shards, engine, WHOLE)
    engine.evict(keys[2:])
    engine.pool._emit_block_removed_events([bytes(36)] * 1000)
    expect(shards, engine, 2 * BLOCK)
    assert len(engine.mirror.ids()) == 2


def test_two_of_vllms_keys_for_one_block_list_it_once(shards, engine):
    keys = engine.compute(PROMPT) + engine.compute(PROMPT, seed=b"another adapter's name")
    expect(shards, engine, WHOLE)
    assert len(engine.mirror.ids()) == 70
    engine.evict(keys)
    expect(shards, engine, 0)


def test_a_reset_ends_it_before_the_weights_are_known_again(shards, engine):
    engine.compute(PROMPT)
    expect(shards, engine, WHOLE)
    engine.cached.clear()
    engine.weights = None
    engine.reporter.note_reset()
    expect(shards, engine, 0)
    eventually(lambda: num_listed(shards) == 0)
    engine.compute(PROMPT)
    engine.reporter.report()
    engine.weights = "v1"
    expect(shards, engine, WHOLE)


def test_new_weights_start_with_nothing(shards, worker, engine):
    engine.compute(PROMPT)
    expect(shards, engine, WHOLE)
    worker.close()
    shards.attach("a", node=0, weights="v2")
    engine.weights = "v2"
    expect(shards, engine, 0)
    engine.compute(PROMPT[: 3 * BLOCK])
    expect(shards, engine, 3 * BLOCK)


@pytest.mark.parametrize("has_exited", [True, False])
def test_a_restarted_engine_is_not_credited_with_its_old_cache(shards, worker, engine, has_exited):
    engine.compute(PROMPT)
    expect(shards, engine, WHOLE)
    if has_exited:
        worker.close()
    shards.attach("a", node=0)
    assert credited(shards) == 0
    successor = Engine(shards)
    eventually(lambda: successor.reporter.report() or num_listed(shards) == 0)


def test_it_ends_when_only_the_ranks_live_on(shards, engine, monkeypatch):
    engine.compute(PROMPT)
    expect(shards, engine, WHOLE)
    monkeypatch.setattr(engine_caches, "_LAPSE_S", 0)
    eventually(lambda: credited(shards) == num_listed(shards) == 0)


def test_it_comes_back_after_its_shard_restarts(shards, engine):
    keys = engine.compute(PROMPT)
    expect(shards, engine, WHOLE)
    shards.stop(0)
    engine.evict(keys[66:])
    engine.reporter.report()
    shards.start(0)
    expect(shards, engine, 66 * BLOCK)


def test_changes_that_a_failed_call_lost_are_made_good(shards, engine, monkeypatch):
    def fail(*_):
        raise UnavailableError("the shard did not answer")

    keys = engine.compute(PROMPT)
    expect(shards, engine, WHOLE)
    engine.evict(keys[7:])
    with monkeypatch.context() as patch:
        patch.setattr(ClusterControls, "list_own_cache", fail)
        engine.reporter.report()
    expect(shards, engine, 7 * BLOCK)
    eventually(lambda: num_listed(shards) == 1)


def test_a_parallel_engine_is_listed_by_one_of_its_shards(shards):
    for node in range(2):
        shards.attach("a", node=node, rank=Rank(tp=2, tp_rank=1 - node))
    engine = Engine(shards)
    engine.compute(PROMPT)
    expect(shards, engine, WHOLE)
    assert num_listed(shards) == 1


def test_a_shard_refuses_a_listing_that_it_cannot_place(shards, worker):
    shards.status()
    send, first = ClusterControls(shards).list_own_cache, CacheChanges(tag=bytes(12), is_first=True)
    assert not send("a", "v1", CacheChanges(tag=bytes(12)))
    assert not send("a", "v2", first)
    with pytest.raises(ConfigError, match="tag"):
        send("a", "v1", CacheChanges(tag=b"short", is_first=True))
    assert send("a", "v1", first)
