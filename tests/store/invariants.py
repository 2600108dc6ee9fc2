"""What must hold of a store after every call."""

from collections import Counter

from kvcluster.keys.ranks import groups_of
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
        assert tier.allocator.used_bytes == _bytes(tier, owned), "a slot has leaked"
        assert tier.unleased_bytes == _bytes(tier, unleased)
        assert tier.spare_bytes == _bytes(tier, [page for page in stored if page.is_spare])
        assert tier.by_group == Counter(groups_of(tier.pages))
        assert tier.by_namespace == Counter(page.origin.namespace for page in stored)


def _bytes(tier, pages):
    return sum(tier.page_bytes(page.key) for page in pages)
