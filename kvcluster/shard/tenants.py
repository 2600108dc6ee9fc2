"""Each tenant's use of a shard, under a name that does not give its salt away."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from kvcluster.protocol.records import OTHER_TENANTS, TenantStats
from kvcluster.store.records import Tenant
from kvcluster.store.usage import TenantUsage

MAX_LISTED = 16
MAX_EXPORTED = 64
_MAX_COUNTED = 4096
_LEAST_EXPORTED_SHARE = 0.01
_MAX_RANKED = 200
"""Of each tier. No tenant with a hundredth of it is left out."""


def tenant_name(tenant: Tenant) -> str:
    return "unsalted" if tenant is None else tenant[:4].hex()


@dataclass(frozen=True)
class Tenants:
    held: Counter[Tenant]
    """Bytes in all tiers, of the largest and the most hit."""
    total_held: int
    hits: Counter[Tenant]
    total_hits: int

    def named(self, tenants: Iterable[Tenant]) -> dict[str, TenantStats]:
        """Adds the rest up as `OTHER_TENANTS`."""
        stats = {
            tenant_name(each): TenantStats(self.held[each], self.hits[each]) for each in tenants
        }
        rest = TenantStats(
            self.total_held - sum(each.used_bytes for each in stats.values()),
            self.total_hits - sum(each.hit_tokens for each in stats.values()),
        )
        return stats | ({OTHER_TENANTS: rest} if rest.used_bytes or rest.hit_tokens else {})

    def listed(self) -> dict[str, TenantStats]:
        """Names the largest and the most hit."""
        ranked = (each.most_common(MAX_LISTED // 2) for each in (self.held, self.hits))
        return self.named(tenant for some in ranked for tenant, _ in some)


class TenantHits:
    """Counts for those that hit most recently. Safe from many threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tokens: OrderedDict[Tenant, int] = OrderedDict()
        self._total = 0

    def add(self, tenant: Tenant, num_tokens: int) -> None:
        with self._lock:
            self._total += num_tokens
            self._tokens[tenant] = self._tokens.pop(tenant, 0) + num_tokens
            if len(self._tokens) > _MAX_COUNTED:
                self._tokens.popitem(last=False)

    def beside(self, tiers: Sequence[TenantUsage], also: Collection[Tenant] = ()) -> Tenants:
        """Looks at the bytes of a bounded number of tenants, and at those of `also`."""
        with self._lock:
            hits, total_hits = Counter(self._tokens), self._total
        wanted = [*also, *(tenant for tenant, _ in hits.most_common(MAX_EXPORTED))]
        wanted += [tenant for tier in tiers for tenant in tier.largest(_MAX_RANKED)]
        held = Counter({each: sum(tier.bytes[each] for tier in tiers) for each in wanted})
        return Tenants(+held, sum(tier.total_bytes for tier in tiers), hits, total_hits)


class ExportedTenants:
    """A metric's series never goes away, so only a few tenants get one in a shard's life. Each must
    first have had a noticeable share of the shard's memory or of its hits."""

    def __init__(self) -> None:
        self.chosen: set[Tenant] = set()

    def of(self, tenants: Tenants, capacity_bytes: int) -> dict[str, TenantStats]:
        """`tenants` has the bytes of those already `chosen`."""
        totals = (tenants.held, capacity_bytes), (tenants.hits, tenants.total_hits)
        for counts, total in totals:
            for tenant, count in counts.most_common(MAX_EXPORTED):
                if count >= _LEAST_EXPORTED_SHARE * total and len(self.chosen) < MAX_EXPORTED:
                    self.chosen.add(tenant)
        return tenants.named(self.chosen)
