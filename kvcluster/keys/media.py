"""Where a request's media items lie, and the key tokens that stand for them.

With a vocabulary of 1000, and one item in the runs (1, 2) and (4, 2):

    tokens      a  M     M     b  M     M
    key tokens  a  1000  1001  b  1002  1003
                   ^ a field gives the item's id and total length
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import length_hint
from typing import Any, NamedTuple

from kvcluster.errors import RequestHashError
from kvcluster.keys.encoding import NUMBER_LIMIT, Tag, field, numbers_field, pack_numbers, pack_text
from kvcluster.keys.limits import MAX_MEDIA_ITEMS, MAX_MEDIA_RUNS, MAX_TEXT_LENGTH, require_within
from kvcluster.keys.request import Media
from kvcluster.keys.values import is_integer


class Run(NamedTuple):
    start: int
    stop: int
    key_token: int
    """That of its first position. The others count up from it."""


class _Item(NamedTuple):
    id: str
    start: int
    length: int


class MediaLayout:
    """Checked, and the same however the items and runs were ordered or split."""

    def __init__(self, media: Sequence[Media], vocab_size: int | None) -> None:
        if not isinstance(media, list | tuple):
            raise RequestHashError(f"media must be a list, not {type(media).__name__}", "media")
        if media and not vocab_size:
            raise RequestHashError(
                "media cannot be keyed, since the model's vocab_size is unknown", "vocab_size"
            )
        require_within(len(media), MAX_MEDIA_ITEMS, "media items")
        runs = (getattr(each, "runs", ()) for each in media)
        require_within(sum(map(length_hint, runs)), MAX_MEDIA_RUNS, "media runs")
        self._runs: list[Run] = []
        self.fields: list[tuple[int, bytes]] = []
        """Each with the position that it describes."""
        self.stop = 0
        """One past the last position of any item."""
        previous = None
        for run, item in sorted(pair for each in media for pair in _runs_of(each, vocab_size or 0)):
            if run.start < self.stop:
                raise RequestHashError(f"media runs overlap at position {run.start}", "media")
            if run.start == item.start:
                payload = pack_numbers(run.start, item.length) + pack_text(item.id)
                self.fields.append((run.start, field(Tag.MEDIA_START, payload)))
            elif item != previous:
                # Interleaved items have equal key tokens, so say whose these are.
                resume = numbers_field(Tag.MEDIA_RESUME, run.start, item.start)
                self.fields.append((run.start, resume))
            self._runs.append(run)
            self.stop, previous = run.stop, item

    def within(self, start: int, stop: int) -> Iterator[Run]:
        """The runs cut to [start, stop), with positions that count from `start`."""
        first = bisect_right(self._runs, start, key=lambda run: run.stop)
        for run in self._runs[first:]:
            if run.start >= stop:
                return
            low, high = max(run.start, start), min(run.stop, stop)
            yield Run(low - start, high - start, run.key_token + low - run.start)


def _runs_of(media: Media, vocab_size: int) -> Iterator[tuple[Run, _Item]]:
    if type(media) is not Media:
        raise RequestHashError(f"expected Media, not {type(media).__name__}", "unknown")
    if not isinstance(media.id, str) or not media.id:
        raise RequestHashError("a media item needs an id, as text", "media")
    require_within(len(media.id), MAX_TEXT_LENGTH, "characters of a media id")
    spans = _checked_spans(media.runs)
    item = _Item(media.id, spans[0][0], sum(length for _, length in spans))
    if max(sum(spans[-1]), vocab_size + item.length) >= NUMBER_LIMIT:
        raise RequestHashError("a media run is out of range", "media")
    key_token = vocab_size
    for start, length in spans:
        yield Run(start, start + length, key_token), item
        key_token += length


def _checked_spans(runs: Any) -> list[tuple[int, int]]:
    runs = runs.tolist() if hasattr(runs, "tolist") else runs
    if not isinstance(runs, list | tuple) or not runs:
        raise RequestHashError("a media item needs a list of one or more runs", "media")
    for run in runs:
        if not (isinstance(run, list | tuple) and len(run) == 2 and all(map(is_integer, run))):
            raise RequestHashError("a media run must be two integers: start and length", "media")
        if run[0] < 0 or run[1] < 1:
            raise RequestHashError(f"the media run ({run[0]}, {run[1]}) is out of range", "media")
    return sorted((int(start), int(length)) for start, length in runs)
