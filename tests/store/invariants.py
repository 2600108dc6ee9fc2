"""What must hold of a store after every call."""

from collections import Counter

from kvcluster.store.disk.records import MAX_RECORD_PAGES
from tests.pool.invariants import check_allocator


def check_store(store):
    leases = [*store.leases._brief.values(), *store.leases._pins.values()]
    assert store.leases.by_tier() == Counter(tier for lease in leases for tier in lease.tiers)
    for tier in store._tiers:
        check_allocator(tier.allocator)
        leased = [page for lease in leases for page in lease.pages[tier.number]]
        num_leases = Counter(page.handle for page in leased if page.committed)
        stored = list(tier.pages)
        assert len(stored) == len(tier.pages)
        assert tier.pages._by_key.find([page.key for page in stored]) == stored
        unleased = [page for page in stored if not page.num_leases]
        owned = list({page.handle: page for page in (*stored, *leased)}.values())
        assert all(page.num_leases == num_leases[page.handle] for page in owned)
        assert Counter(tier.order) == Counter(unleased), "just the unleased pages are evictable"
        assert len(set(tier.locations(owned))) == len(owned), "two pages share a slot"
        assert tier.allocator.used_bytes == _bytes(owned), "a slot has leaked"
        assert tier.unleased_bytes == _bytes(unleased)
        assert tier.spare_bytes == _bytes([page for page in stored if page.is_spare])
        assert tier.layouts.bytes == _by(stored, lambda page: (page.origin.profile, page.key[0]))
        assert tier.tenants.bytes == _by(owned, lambda page: page.origin.salt)
        assert tier.tenants.total_bytes == _bytes(owned)
        assert Counter(tier.tenants.largest(len(owned) + 1)) == Counter(list(tier.tenants.bytes))
    leased = [record for lease in leases for record in lease.records]
    check_disk(store.disk, leased)


def check_disk(disk, leased):
    """`leased` has a record once for each reader. A writer may hold one more lease on any."""
    listed, num_leases = list(disk._records.values()), Counter(leased)
    live = [each for each in listed if each.state != "dropped"]
    readable = [each for each in live if each.state == "readable"]
    placed = live if disk._ring is None else list(disk._ring)
    assert set(live) <= set(placed), "a record has no room"
    assert set(disk._unswept) == set(listed) - set(live)
    end = 0
    for record in sorted(placed, key=lambda each: each.offset):
        assert end <= record.offset, "two records overlap"
        assert record.num_leases - num_leases[record] in (0, 1), "a lease has leaked"
        end = record.end
    assert end <= disk.capacity_bytes
    for record in live:
        first = record.number * MAX_RECORD_PAGES
        places = list(range(first, first + record.num_pages))
        assert disk._table.get(record.keys()) == places, "a key is in two records"
    use, by_tenant, by_group = disk.use(0), Counter(), Counter()
    for record in live:
        by_tenant[record.origin.salt] += record.num_bytes
    for record in filter(lambda each: each.origin.profile, readable):
        for key in record.keys():  # noqa: SIM118
            by_group[record.origin.profile, key[0]] += record.page_bytes
    assert (disk.tenants.bytes, disk.layouts.bytes) == (by_tenant, by_group)
    assert use.used_bytes == by_tenant.total()
    assert use.num_pages == sum(each.num_pages for each in readable)


def _bytes(pages):
    return sum(page.size for page in pages)


def _by(pages, key):
    totals = Counter()
    for page in pages:
        totals[key(page)] += page.size
    return totals
