"""Lets the scheduler wait until every rank has done something."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable


class Receipts:
    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self._numbers = itertools.count()
        self._waiting: dict[int, Callable[[], None]] = {}
        self._given: Counter[int] = Counter()

    def expect(self, then: Callable[[], None]) -> int:
        """Returns the number that each rank is to report. `then` follows the last of them."""
        self._waiting[number := next(self._numbers)] = then
        return number

    def cancel(self, number: int) -> None:
        """For a number that no rank has been sent."""
        del self._waiting[number]

    def note(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._given[number] += 1
            if self._given[number] == self._num_ranks:
                del self._given[number]
                self._waiting.pop(number)()
