"""Pull or recompute, over a link that really is slowed."""

import contextlib

import pytest

from kvcluster import Rank
from kvcluster.client.adapters import ClusterControls
from kvcluster.errors import ConfigError
from tests.builders import checked_load, eventually, saved_prompt, tiny_model
from tests.in_process import starting
from tests.slow_link import SlowLink

WIDE = tiny_model(head_dim=512)  # 8 KiB a token
BLOCKS, TOKENS = 16, 256  # 2 MiB
PREFILL = 1000  # tokens a second, so a pull must beat 8 MB/s
SLOW = 4e6


@pytest.fixture
def start(redis_server):
    with starting(redis_server.url) as start:
        yield lambda **options: start(model=WIDE, pool_bytes=16 << 20, **options)


def slowed(shards, node):
    link = SlowLink(shards.shards[node])
    link.bytes_per_s = SLOW
    return contextlib.closing(link)


def report(shards, worker):
    worker.report_prefill(PREFILL, 1.0)
    eventually(lambda: shards._directory.refresh().prefill_speed(worker.name))


def expected_pull(shards, request, name):
    """What a new scheduler would predict, once the shards' speeds have reached the registry."""
    shards._directory.refresh()
    shards._routing._router = type(shards._routing._router)(lambda: 0.0)
    return shards.route(request, candidates=[name])[0].pulled_tokens


@pytest.mark.slow
def test_the_choice_turns_to_recompute_on_a_slowed_link_and_back(start):
    shards = start()
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    report(shards, b)
    with slowed(shards, 0) as link:
        link.bytes_per_s = None
        assert checked_load(b, *saved_prompt(a, BLOCKS)) == TOKENS

        link.bytes_per_s = SLOW / 4
        eventually(lambda: checked_load(b, *saved_prompt(a, BLOCKS)) == 0)
        request, kv = saved_prompt(a, BLOCKS)
        assert (
            checked_load(b, request, kv)
            == ClusterControls(shards).confirm(request, "b", "v1", 999).tokens
            == 0
        )
        assert shards.lookup(request).tokens == TOKENS
        eventually(lambda: expected_pull(shards, request, "b") == 0)
        assert b.stats()["declined_tokens"] == 2 * TOKENS
        assert not any(name.startswith("failed") for name in b.stats())

        link.bytes_per_s = None
        eventually(
            lambda: ClusterControls(shards).confirm(request, "b", "v1", 999).tokens == TOKENS
        )
        eventually(lambda: expected_pull(shards, request, "b") == TOKENS)
        assert checked_load(b, request, kv) == TOKENS
        eventually(lambda: shards.counters(1).get("link_probes"))


def test_it_pulls_until_prefill_is_timed_and_then_only_what_was_agreed(start):
    shards = start()
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    with slowed(shards, 0):
        assert checked_load(b, *saved_prompt(a, BLOCKS)) == TOKENS
        request, kv = saved_prompt(a, BLOCKS + 2)
        b.save(request, [[tensor[:32] for tensor in layer] for layer in kv])
        assert ClusterControls(shards).confirm(request, "b", "v1", 999).tokens == TOKENS + 32
        report(shards, b)
        assert (
            checked_load(b, request, kv)
            == ClusterControls(shards).confirm(request, "b", "v1", 999).tokens
            == 32
        )
        assert checked_load(b, *saved_prompt(a, 2)) == 32  # too small to weigh
        with b.hold(request, max_tokens=TOKENS + 32) as hit:
            assert hit.tokens == TOKENS + 32


@pytest.mark.parametrize(("mode", "tokens"), [("always", TOKENS), ("never", 0)])
def test_the_config_can_fix_the_choice(start, mode, tokens):
    shards = start(cache={"pull": mode})
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    b.report_prefill(10**9 if tokens else 1, 1.0)
    eventually(lambda: shards._directory.refresh().prefill_speed("b"))
    for _ in range(2):
        request, kv = saved_prompt(a, BLOCKS)
        assert expected_pull(shards, request, "b") == tokens
        assert checked_load(b, request, kv) == tokens


@pytest.mark.parametrize("first", [0, 1])
def test_ranks_follow_the_first_to_choose(start, first):
    shards = start(nodes=4, tensor_parallel=2)
    ranks = [shards.attach("ab"[n // 2], node=n, rank=Rank(tp=2, tp_rank=n % 2)) for n in range(4)]
    report(shards, ranks[2])
    eventually(lambda: shards.shards[3]._directory.last_known().prefill_speed("b"))
    request, kv = saved_prompt(ranks[0], BLOCKS)
    ranks[1].save(request, kv)
    assert checked_load(ranks[2 + first], request, kv) == TOKENS
    # By the time that the other rank asks, it has found its own link to be hopeless.
    speeds, owner = shards.shards[3 - first]._speeds, shards.shards[1 - first].describe()
    speeds.observe(owner.link_name, 1 << 20, 1000.0)
    assert checked_load(ranks[3 - first], request, kv) == TOKENS

    for _ in range(20):
        speeds.observe(owner.link_name, 1 << 20, 1000.0)
    request, kv = saved_prompt(ranks[0], BLOCKS)
    ranks[1].save(request, kv)
    assert [checked_load(ranks[n], request, kv) for n in (3 - first, 2 + first)] == [0, 0]


def test_a_prefill_report_must_be_numbers(start):
    with pytest.raises(ConfigError, match="tokens and seconds"):
        start(nodes=1).attach("a").report_prefill("many", 1)
