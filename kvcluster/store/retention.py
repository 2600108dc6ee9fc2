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
_PRIOR_REUSES = 30  # a chain leaves about ten samples, so this is three chains


def best_retention(
    kinds: NDArray[np.uint8],
    pages: Floats,
    ages: Floats,
    reused: NDArray[np.bool_],
    family_of: NDArray[np.intp],
    budget: float,
) -> Floats:
    """Seconds for each kind, such that these samples would take at most `budget` page-seconds.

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
    low, high = 0, len(_PRICES) - 1
    while True:
        middle = (low + high) // 2
        choice = np.argmax(hits - _PRICES[middle] * seconds, axis=1)
        if low == high:
            return np.asarray(_AGES[choice], np.float64)
        if arrived @ seconds[np.arange(len(choice)), choice] <= budget:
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
    spans = np.minimum(np.searchsorted(_AGES, ages, "right"), len(_WIDTHS)) - 1
    cells = kinds.astype(np.intp) * len(_WIDTHS) + spans

    def table(weights: Floats) -> Floats:
        sums = np.bincount(cells, weights, len(family_of) * len(_WIDTHS))
        return sums.reshape(len(family_of), -1).astype(np.float64)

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
