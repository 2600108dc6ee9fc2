"""How much of a save is worth what it would evict.

A long prompt may need most of a small pool. If it is unlikely to come again, it would evict better
pages, and then be evicted by the next save.
"""

from collections.abc import Sequence
from itertools import accumulate, chain

from kvcluster.store.eviction.policy import EvictionPolicy
from kvcluster.store.records import Origin, Page
from kvcluster.store.tier import Tier

_ALWAYS_ADMITTED = 1 / 16
"""Any save may add this share of the pool, so that only a long one is ever cut short."""


def num_admitted(
    pool: Tier,
    policy: EvictionPolicy,
    keys: Sequence[bytes],
    origin: Origin,
    found: Sequence[Page | None],
    now: float,
    peer_free_bytes: int,
) -> int:
    """Returns how many of the first keys evict no page that is due after them.

    `found` has the pool's copies of the keys, which the caller has leased. A chain is admitted
    whole if its victims fit in a peer's free room.
    """
    if not policy.max_penalty_s:
        return len(keys)
    absent, sizes = [at for at, page in enumerate(found) if not page], pool.sizes_of(keys, origin)
    room, allowed = pool.allocator.free_bytes, _ALWAYS_ADMITTED * pool.capacity_bytes
    if sum(map(sizes.__getitem__, absent)) <= max(room + peer_free_bytes, allowed):
        return len(keys)
    # A page is due no sooner than those after it.
    penalties_s = [*accumulate(reversed(policy.rate(keys, absent[0]).penalties_s), min)][::-1]
    victims = chain.from_iterable(pool.cold_runs())
    for at in absent:
        room, allowed = room - sizes[at], allowed - sizes[at]
        while room < 0:
            if (victim := next(victims, None)) is None:
                return at
            if allowed < 0 and not victim.is_spare and victim.due_at > now - penalties_s[at]:
                return at
            room += victim.size
    return len(keys)
