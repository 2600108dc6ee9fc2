"""Clients of Mooncake Store. They run in .venv-mooncake, through `Apart`."""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.race import BenchmarkError


class _Client:
    def __init__(self, master_port: int, segment_bytes: int) -> None:
        self._store: Any = import_module("mooncake.store").MooncakeDistributedStore()
        master = f"127.0.0.1:{master_port}"
        if self._store.setup(
            "127.0.0.1", "P2PHANDSHAKE", segment_bytes, 1 << 20, "tcp", "", master
        ):
            raise BenchmarkError("Mooncake's client did not start")

    def close(self) -> None:
        self._store.close()

    def _register(self, array: NDArray[Any]) -> int:
        if self._store.register_buffer(array.ctypes.data, array.nbytes):
            raise BenchmarkError("Mooncake did not register a buffer")
        return int(array.ctypes.data)

    def _put(self, keys: list[str], pages: NDArray[Any]) -> None:
        start, size = self._register(pages), pages[0].nbytes
        addresses = [start + number * size for number in range(len(keys))]
        if any(self._store.batch_put_from(keys, addresses, [size] * len(keys))):
            raise BenchmarkError("Mooncake did not store every page")
        self._store.unregister_buffer(start)


class Holder(_Client):
    """The only client with a segment, so that every read by another is remote."""

    def put(self, num_pages: int, page_bytes: int) -> None:
        self._put(_page_keys(num_pages), _pages(num_pages, page_bytes))


class Reader(_Client):
    """Reads into scattered blocks of a registered cache.

    A block holds all its layers, so that a page arrives in one piece. That is less than we are
    timed for, which is to spread each page over every layer's K and V.
    """

    def __init__(self, master_port: int, num_pages: int, page_bytes: int) -> None:
        super().__init__(master_port, 0)
        num_blocks = num_pages + num_pages // 4
        self._expected = _pages(num_pages, page_bytes)
        self._cache = np.zeros((num_blocks, page_bytes // 8), np.int64)
        self._ids = np.random.default_rng(1).permutation(num_blocks)[:num_pages]
        self._addresses = (self._register(self._cache) + self._ids * page_bytes).tolist()
        self._sizes = [page_bytes] * num_pages
        self._keys = _page_keys(num_pages)

    def prepare(self) -> None:
        self._cache.fill(0)

    def read(self, pages_per_call: int) -> None:
        for start in range(0, len(self._keys), pages_per_call):
            some = slice(start, start + pages_per_call)
            self._store.batch_get_into(self._keys[some], self._addresses[some], self._sizes[some])

    def is_correct(self) -> bool:
        return all(map(np.array_equal, map(self._cache.__getitem__, self._ids), self._expected))


class Asker(_Client):
    """Holds a tiny object for each block, and asks the master which exist."""

    def __init__(self, master_port: int, stored: list[list[str]]) -> None:
        super().__init__(master_port, 256 << 20)
        for keys in stored:
            self._put(keys, _pages(len(keys), 64))
        self._prompts: list[list[str]] = []
        self._answers: list[list[int]] = []
        self._num_present = 0

    def warm_up(self, prompts: list[list[str]], num_present: int) -> None:
        """Asks about the first, and keeps the others for `ask`."""
        first, *self._prompts = prompts
        self._answers, self._num_present = [], num_present
        self._store.batch_is_exist(first)

    def ask(self) -> None:
        self._answers = [self._store.batch_is_exist(keys) for keys in self._prompts]

    def is_correct(self) -> bool:
        return {sum(answer) for answer in self._answers} == {self._num_present}


def _pages(num_pages: int, page_bytes: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(1, 1 << 63, (num_pages, page_bytes // 8))


def _page_keys(num_pages: int) -> list[str]:
    return [f"{number:064x}" for number in range(num_pages)]
