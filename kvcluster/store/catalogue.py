"""A store's readable pages by key, their totals, and what the index has yet to hear of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TypeVar

from kvcluster.keys.ranks import groups_of
from kvcluster.store.records import Page

Item = TypeVar("Item")


class Catalogue:
    def __init__(self, page_bytes: Sequence[int]) -> None:
        """`page_bytes` is by layer group."""
        self.pages: dict[bytes, Page] = {}
        self.by_namespace: Counter[bytes] = Counter()
        self.by_group: Counter[int] = Counter()
        self.spare_bytes = 0
        self._page_bytes = page_bytes
        self._changes: dict[bytes, bool] = {}

    def num_bytes(self, keys: Iterable[bytes]) -> int:
        return sum(map(self._page_bytes.__getitem__, groups_of(keys)))

    def add(self, pages: Sequence[Page]) -> list[Page]:
        """Returns those whose key was free. They are transient until `keep`."""
        add = self.pages.setdefault
        added = [page for page in pages if add(page.key, page) is page]
        self.by_namespace.update([page.origin.namespace for page in added])
        self.by_group.update(groups_of([page.key for page in added]))
        return added

    def keep(self, pages: Sequence[Page]) -> None:
        """They are wanted here, and so neither transient nor spare."""
        self.set_spare(pages, False)
        keys = []
        for page in pages:
            if page.transient:
                page.transient = False
                keys.append(page.key)
        self._note(keys, present=True)

    def remove(self, pages: Sequence[Page]) -> None:
        self.set_spare(pages, False)
        keys = [page.key for page in pages]
        for key in keys:
            del self.pages[key]
        _deduct(self.by_group, groups_of(keys))
        _deduct(self.by_namespace, [page.origin.namespace for page in pages])
        self._note([page.key for page in pages if not page.transient], present=False)

    def set_spare(self, pages: Iterable[Page], is_spare: bool) -> list[Page]:
        """Returns those that it changed, once each."""
        changed = []
        for page in pages:
            if page.is_spare != is_spare:
                page.is_spare = is_spare
                changed.append(page)
        if changed:
            num_bytes = self.num_bytes([page.key for page in changed])
            self.spare_bytes += num_bytes if is_spare else -num_bytes
        return changed

    def drain_changes(self, everything: bool = False) -> dict[bytes, bool]:
        """Keys that came (True) or went (False) since the last call, or all that are present."""
        changes, self._changes = self._changes, {}
        if everything:
            return {key: True for key, page in self.pages.items() if not page.transient}
        return changes

    def invariants(self) -> dict[str, bool]:
        pages = self.pages.values()
        return {
            "spare copies are counted": self.spare_bytes
            == self.num_bytes(page.key for page in pages if page.is_spare),
            "groups are counted": self.by_group == Counter(groups_of(self.pages)),
            "namespaces are counted": self.by_namespace
            == Counter(page.origin.namespace for page in pages),
        }

    def _note(self, keys: Iterable[bytes], present: bool) -> None:
        # Coming and going cancel out, which bounds the backlog while nobody drains it.
        changes = self._changes
        for key in keys:
            if changes.pop(key, None) is None:
                changes[key] = present


def _deduct(counts: Counter[Item], items: Iterable[Item]) -> None:
    for item, run in groupby(items):
        counts[item] -= len(list(run))
        if not counts[item]:
            del counts[item]
