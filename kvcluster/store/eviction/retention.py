"""From how soon each kind of page was reused, to how long each kind should be kept.

Keeping a page to some age earns a chance of a hit, and costs page-seconds. At the best split of a
cache, every kind is kept for as long as that pays at one common price. The price is the lowest at
which all fits, by Little's law: pages held = pages arriving each second * seconds each stays.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_AGES = np.concatenate([[0.0], 2.0 ** np.arange(-5, 17, 0.5)])  # 31 ms to a day
_WIDTHS = np.diff(_AGES)
_PRICES = 2.0 ** np.arange(-24, 8, 0.125)
_FILL = 0.7
"""The share of the capacity to grant. What is left over keeps every page longer, as in LRU, whereas
a shortfall would evict the kinds with short grants at once."""
_PRIOR_REUSES = 30  # a chain leaves about ten samples, so this is three chains


def best_retention(
    kinds: NDArray[np.uint8],
    pages: Floats,
    ages: Floats,
    reused: NDArray[np.bool_],
    family_of: NDArray[np.intp],
    capacity_pages: float,
    span_s: float,
) -> Floats:
    """Seconds for each kind, such that these samples of the last `span_s` would have fitted.

    A sample is some `pages` of one kind, and the age at which they were `reused`, or have reached
    without that. A kind with few samples is taken to be like its family.
    """
    hazard = _hazards(kinds, pages, ages, reused, family_of)
    exposure = hazard * _WIDTHS
    unused = np.exp(exposure - np.cumsum(exposure, axis=1))  # at the start of each span of ages
    hit = unused * -np.expm1(-exposure)
    stay = np.divide(hit, hazard, out=unused * _WIDTHS, where=hazard > 0)
    hits, seconds = (np.pad(np.cumsum(each, axis=1), ((0, 0), (1, 0))) for each in (hit, stay))
    arrived = np.bincount(kinds, pages, len(family_of))
    # What would be held at this moment, which shows a surge before the mean over `span_s` does.
    waiting = _table(kinds, _spans(ages), pages * ~reused, len(family_of))
    held = np.pad(np.cumsum(waiting, axis=1), ((0, 0), (1, 0)))
    room = _FILL * capacity_pages
    low, high = 0, len(_PRICES) - 1
    while True:
        middle = (low + high) // 2
        choice = np.argmax(hits - _PRICES[middle] * seconds, axis=1)
        if low == high:
            return np.asarray(_AGES[choice], np.float64)
        chosen = np.arange(len(choice)), choice
        if arrived @ seconds[chosen] <= room * span_s and held[chosen].sum() <= room:
            high = middle
        else:
            low = middle + 1


def _hazards(
    kinds: NDArray[np.uint8],
    pages: Floats,
    ages: Floats,
    reused: NDArray[np.bool_],
    family_of: NDArray[np.intp],
) -> Floats:
    """By kind and span of ages: reuses for each second that a page has waited."""
    ages = np.clip(ages, 0, _AGES[-1])
    spans = _spans(ages)

    def table(weights: Floats) -> Floats:
        return _table(kinds, spans, weights, len(family_of))

    def reaching(ended: Floats) -> Floats:
        return np.cumsum(ended[:, ::-1], axis=1)[:, ::-1]

    ended = table(pages)
    # Reuse is taken to come halfway through its span, so that one at age 0 has a finite rate.
    last_wait = np.where(reused, _WIDTHS[spans] / 2, ages - _AGES[spans])
    waited = (reaching(ended) - ended) * _WIDTHS + table(pages * last_wait)
    counts = np.stack([table(pages * reused), waited, reaching(table(np.ones(len(ages))))])
    of_all = counts.sum(axis=1)
    of_family = np.stack(
        [counts[:, family_of == n].sum(axis=1) for n in range(family_of.max() + 1)], 1
    )
    hazard: Floats = np.zeros(len(_WIDTHS))
    levels = ((of_all, 0), (of_family[:, family_of], _PRIOR_REUSES), (counts, _PRIOR_REUSES))
    for (hits, wait, samples), prior in levels:
        own = np.divide(hits, wait, out=np.zeros_like(hits), where=wait > 0)
        reuses = samples * -np.expm1(-np.maximum(own, hazard) * _WIDTHS)  # seen, or expected
        hazard = hazard + (own - hazard) * (reuses / (reuses + prior) if prior else 1)
    return hazard


def _spans(ages: Floats) -> NDArray[np.intp]:
    return np.clip(np.searchsorted(_AGES, ages, "right"), 1, len(_WIDTHS)) - 1


def _table(
    kinds: NDArray[np.uint8], spans: NDArray[np.intp], weights: Floats, num_kinds: int
) -> Floats:
    cells = kinds.astype(np.intp) * len(_WIDTHS) + spans
    sums = np.bincount(cells, weights, num_kinds * len(_WIDTHS))
    return sums.reshape(num_kinds, -1).astype(np.float64)
