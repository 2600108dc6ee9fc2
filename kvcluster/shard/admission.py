"""Decides whether a shard can take an engine's pages."""

from dataclasses import dataclass, replace

from kvcluster.errors import MismatchError, PoolError, one_line
from kvcluster.index.directory import Directory
from kvcluster.protocol.engine import Attachment
from kvcluster.shard.contents import Contents
from kvcluster.shard.refusals import Refusals
from kvcluster.shard.roster import Roster
from kvcluster.store.profiles import Profile

MAX_LAYOUTS = 64


@dataclass(frozen=True)
class Admission:
    contents: Contents
    roster: Roster
    directory: Directory
    refusals: Refusals

    def admit(self, attachment: Attachment) -> None:
        """Raises with the cause, which `doctor` then shows, or prepares the shard."""
        worker, profile, geometry = (
            attachment.rank.worker,
            attachment.rank.profile,
            attachment.geometry,
        )
        try:
            with self.contents as store:
                here = [*store.profiles(), *(each.profile for each in self.roster.live_ranks())]
            _require_within_limit(profile, here)
            elsewhere = self.directory.last_known().profiles_in(profile.namespace)
            _require_same_sizes(profile, [*here, *elsewhere])
            # It may become the default, and a later engine has its own weights.
            unweighted = replace(geometry, model=replace(geometry.model, weights=None))
            self.contents.prepare(unweighted, profile.footprint)
        except Exception as error:
            self.refusals.add(worker, one_line(error))
            raise
        self.refusals.remove(worker)


def _require_within_limit(new: Profile, known: list[Profile]) -> None:
    footprints = {each.footprint for each in known}
    if new.footprint not in footprints and len(footprints) >= MAX_LAYOUTS:
        raise PoolError(
            f"a shard takes {MAX_LAYOUTS} page layouts at once, and this one has the pages or the "
            "engines of so many; stop an engine and invalidate its weights"
        )


def _require_same_sizes(new: Profile, known: list[Profile]) -> None:
    """Equal keys must mean equal pages, so two models may not claim to be one."""
    sizes = new.page_bytes
    for other in known:
        for each in other.pages if other.namespace == new.namespace else ():
            if sizes.get(each.tag, each.page_bytes) != each.page_bytes:
                raise MismatchError(
                    f"{new.model} has the keys of {other.model}, but pages of {sizes[each.tag]} "
                    f"bytes and not {each.page_bytes}; give it its own weights or config_digest"
                )
