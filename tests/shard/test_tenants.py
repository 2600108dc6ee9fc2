"""Tenants on real shards: their bound, and how they are shown."""

import hashlib
import json
import math

import pytest

from kvcluster import Request
from kvcluster.protocol.records import TenantStats
from kvcluster.shard.tenants import MAX_EXPORTED, MAX_LISTED, ExportedTenants, TenantHits
from kvcluster.store.usage import TenantUsage
from tests.builders import BLOCK, TINY_PAGE_BYTES, checked_load, eventually, random_kv
from tests.in_process import room_for, starting

TOKENS = 4 * BLOCK


@pytest.fixture
def start(redis_server):
    with starting(redis_server.url) as start:
        yield start


def save(worker, salt, number):
    request, kv = Request([number] * (TOKENS + 1), salt=salt), random_kv(worker, TOKENS, number)
    worker.save(request, kv)
    return request, kv


@pytest.mark.parametrize(("share", "hit"), [(0.5, TOKENS), (None, 0)])
def test_a_flood_of_three_times_the_capacity_spares_an_idle_quarter(start, share, hit):
    cache = {"tenant_share": share, "spill": True}
    shards = start(pool_bytes=room_for(32), host_bytes=room_for(96), cache=cache)
    workers = [shards.attach(f"at-{node}", node=node) for node in (0, 1)]
    prompts = 2 * (32 + 96) // 4
    idle = [save(workers[number % 2], "quiet", number) for number in range(prompts // 4)]
    for number in range(3 * prompts):
        save(workers[number % 2], "loud", number)
    assert [checked_load(workers[0], *each) for each in idle] == [hit] * len(idle)


def test_status_shows_use_and_hits_by_tenant_but_no_salt(start):
    shards = start()
    near, far = (shards.attach(f"at-{node}", node=node) for node in (0, 1))
    secret = save(near, "a secret", 1)
    save(near, None, 2)
    assert checked_load(near, *secret) == checked_load(far, *secret) == TOKENS
    expected = {
        hashlib.sha256(b"a secret").hexdigest()[:8]: {
            "used_bytes": 8 * TINY_PAGE_BYTES,
            "hit_tokens": 2 * TOKENS,
        },
        "unsalted": {"used_bytes": 4 * TINY_PAGE_BYTES, "hit_tokens": 0},
    }
    eventually(lambda: shards.status()["tenants"] == expected)
    assert "secret" not in json.dumps(shards.status())


def usage_of(held):
    usage = TenantUsage(math.inf)
    for tenant, num_bytes in held.items():
        usage.change(tenant, num_bytes)
    return usage


def test_the_figures_look_at_few_of_many_tenants_and_miss_no_large_one():
    large = {b"large%d" % number: 10**6 for number in range(50)}
    usage = usage_of(large | {number.to_bytes(4): 1 + number % 99 for number in range(50_000)})
    (hits := TenantHits()).add((5).to_bytes(4), 10)
    tenants = hits.beside([usage], also=[(7).to_bytes(4)])
    assert len(tenants.held) < 300
    assert tenants.held.items() >= (large | {(5).to_bytes(4): 6, (7).to_bytes(4): 8}).items()
    assert tenants.total_held == usage.bytes.total()


def test_a_shard_lists_few_tenants_and_loses_no_total():
    hits, held = TenantHits(), {number.to_bytes(4): number for number in range(1, 5001)}
    for tenant, number in held.items():
        hits.add(tenant, 5001 - number)
    stats = hits.beside([usage_of(held), usage_of({(7).to_bytes(4): 10**6})]).listed()
    assert len(stats) <= MAX_LISTED + 1
    assert stats["00000007"].used_bytes == 10**6 + 7
    assert sum(each.used_bytes for each in stats.values()) == sum(held.values()) + 10**6
    assert sum(each.hit_tokens for each in stats.values()) == sum(held.values())


def test_only_so_many_tenants_ever_get_a_metric_and_small_ones_take_no_place():
    def export(held):
        tenants = TenantHits().beside([usage_of(held)], exported.chosen)
        return exported.of(tenants, capacity_bytes=1000)

    exported, dozen = ExportedTenants(), {number.to_bytes(4): 80 for number in range(12)}
    assert export({b"tiny": 1}) == {"other": TenantStats(1, 0)}
    assert list(export(dozen).values()) == [TenantStats(80, 0)] * 12
    for number in range(2 * MAX_EXPORTED):
        chosen = export({number.to_bytes(4): 500})
    assert len(chosen) == MAX_EXPORTED + 1
    assert (chosen["00000000"].used_bytes, chosen["other"].used_bytes) == (0, 500)
