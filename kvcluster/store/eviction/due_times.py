"""Turns a policy's penalties into the times at which pages come due for eviction."""

import math
from collections.abc import Iterable, Sequence
from itertools import repeat

from kvcluster.store.eviction.policy import EvictionPolicy
from kvcluster.store.leases import Lease
from kvcluster.store.records import POOL, Page


def after_read(chain: Sequence[Page], now: float) -> None:
    """A page that is read, or copied in without a priority, has no penalty until it is saved."""
    postpone(chain, repeat(now))


def after_write(lease: Lease, policy: EvictionPolicy, now: float) -> None:
    """Only the pool has the policy. The other tiers give no penalty, which is LRU."""
    for tier, pages in enumerate(lease.pages):
        if lease.kind == "spill":
            for page in pages:  # of several chains, so one's priority says nothing of the next
                page.due_at = max(page.due_at, lease.due_at[page.key])
        elif lease.kind == "save" and tier == POOL:
            _after_save(lease, pages, policy, now)
        else:
            after_read(pages, now)


def postpone(chain: Sequence[Page], due_times: Iterable[float]) -> None:
    """Raises the due times of a chain's pages. `due_times` run from the last page back.

    No page comes due before those after it, so a tail is always evicted before its prefix.
    """
    latest = -math.inf
    for page, due_at in zip(reversed(chain), due_times, strict=False):
        if due_at > latest:
            latest = due_at
        if page.due_at > latest:
            latest = page.due_at
        page.due_at = latest


def _after_save(lease: Lease, pages: list[Page], policy: EvictionPolicy, now: float) -> None:
    penalties_s, num_shared = policy.saved(lease.chain, lease.num_found)
    if len(pages) < len(lease.chain):  # the rest of the chain is in other tiers, or was cut off
        position_of = {key: position for position, key in enumerate(lease.chain)}
        positions = [position_of[page.key] for page in pages]
        penalties_s = [penalties_s[position] for position in positions]
        num_shared = sum(position < num_shared for position in positions)
    for page in pages[num_shared:]:
        page.due_at = -math.inf
    due_at = {each: now - each for each in set(penalties_s)}  # one float for a whole run
    postpone(pages, map(due_at.__getitem__, reversed(penalties_s)))
