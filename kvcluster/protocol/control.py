"""What a client may ask of a deployment's supervisor."""

from typing import Protocol

from kvcluster.store.invalidation import Selector


class ControlApi(Protocol):
    """Served through Ray, and on a local socket."""

    def invalidate(self, selector: Selector) -> int:
        """Returns, with the number of pages dropped, once no shard can serve a matching page."""

    def flush(self) -> None:
        """Has every shard write to its disk what is only in its memory, within `flush_s`."""
