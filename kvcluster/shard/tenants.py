"""Each tenant's use of a shard, under a name that does not give its salt away."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kvcluster.protocol.records import OTHER_TENANTS, TenantStats
from kvcluster.store.records import Tenant

MAX_LISTED = 16
MAX_EXPORTED = 64
_MAX_COUNTED = 4096
_LEAST_EXPORTED_SHARE = 0.01


def tenant_name(tenant: Tenant) -> str:
    return "unsalted" if tenant is None else tenant[:4].hex()


@dataclass(frozen=True)
class Tenants:
    held: Counter[Tenant]
    """Bytes in all tiers."""
    hits: Counter[Tenant]
    total_hits: int

    def named(self, tenants: Iterable[Tenant]) -> dict[str, TenantStats]:
        """Adds the rest up as `OTHER_TENANTS`."""
        stats = {
            tenant_name(each): TenantStats(self.held[each], self.hits[each]) for each in tenants
        }
        rest = TenantStats(
            self.held.total() - sum(each.used_bytes for each in stats.values()),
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

    def beside(self, bytes_by_tier: Sequence[Mapping[Tenant, int]]) -> Tenants:
        held = Counter[Tenant]()
        for tier in bytes_by_tier:
            held.update(tier)
        with self._lock:
            return Tenants(held, Counter(self._tokens), self._total)


class ExportedTenants:
    """A metric's series never goes away, so only a few tenants get one in a shard's life. Each must
    first have had a noticeable share of the shard's memory or of its hits."""

    def __init__(self) -> None:
        self._chosen: set[Tenant] = set()

    def of(self, tenants: Tenants, capacity_bytes: int) -> dict[str, TenantStats]:
        totals = (tenants.held, capacity_bytes), (tenants.hits, tenants.total_hits)
        for counts, total in totals:
            for tenant, count in counts.most_common(MAX_EXPORTED):
                if count >= _LEAST_EXPORTED_SHARE * total and len(self._chosen) < MAX_EXPORTED:
                    self._chosen.add(tenant)
        return tenants.named(self._chosen)
