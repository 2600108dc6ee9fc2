"""What must hold of a store after every call."""

from collections import Counter

from tests.pool.invariants import check_allocator


def check_store(store):
    for tier in store._tiers:
        check_allocator(tier.allocator)
        leased = [page for lease in store._leases.values() for page in lease.pages[tier.number]]
        num_leases = Counter(page.handle for page in leased if page.committed)
        stored = list(tier.pages.values())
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


def _bytes(pages):
    return sum(page.size for page in pages)


def _by(pages, key):
    totals = Counter()
    for page in pages:
        totals[key(page)] += page.size
    return totals
