"""What a load from disk is compared with: direct reads, and LMCache in each of its disk modes."""

import json
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks import peers
from benchmarks.peers import LMCACHE
from benchmarks.race import BenchmarkError, Contender
from benchmarks.shapes import Shape
from benchmarks.vllm_server import Child
from kvcluster.disk.format import HEADER_BYTES

_RAW_MODES = ((4, 8), (8, 2), (16, 1))
"""The threads, and the MiB in each read."""
_LMCACHE_MODES = {
    "fs": ("engine_driven", "fs", False),
    "fs_direct": ("engine_driven", "fs", True),
    "native": ("engine_driven", "fs_native", False),
    "native_direct": ("engine_driven", "fs_native", True),
    "native_direct_lmcache_driven": ("lmcache_driven", "fs_native", True),
}
"""Its transfer mode, its adapter, and whether that uses direct I/O."""
_WRITE_S = 120


def then_uncache(prepare: Callable[[], object], folder: Path) -> Callable[[], None]:
    def prepare_cold() -> None:
        prepare()
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # dirty pages would stay
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    return prepare_cold


def raw_reads(slab: Path, num_bytes: int) -> dict[str, Contender]:
    """They read the very bytes that the load does, each thread into one buffer that it reuses."""
    return {
        f"raw_{threads}_threads": _raw(slab, num_bytes, threads, mebibytes << 20)
        for threads, mebibytes in _RAW_MODES
    }


def lmcache(stack: ExitStack, shape: Shape, num_pages: int, folder: Path) -> dict[str, Contender]:
    """Its memory is only a buffer, so every load reads its files."""
    contenders, num_bytes = {}, num_pages * shape.page_bytes
    for name, (mode, adapter, is_direct) in _LMCACHE_MODES.items():
        logs, files = stack.enter_context(peers.log_folder()), folder / f"lmcache-{name}"
        disk = json.dumps({"type": adapter, "base_path": str(files), "use_odirect": is_direct})
        options = f"--l2-adapter={disk}", "--l2-store-policy=skip_l1"
        server = stack.enter_context(peers.lmcache_server(2 * num_bytes, mode, logs, *options))
        arguments = server.wait().port, mode, tuple(shape), num_pages
        target = "benchmarks.lmcache_client.Client"
        client = stack.enter_context(LMCACHE.host(target, arguments, logs / "lmcache-client.log"))
        client.call("prepare")  # which returns once it has stored the request
        _await_files(files, num_bytes)
        contenders[f"lmcache_{name}"] = _reading(client.contender("load"), server, num_bytes)
    return contenders


def _raw(slab: Path, num_bytes: int, num_threads: int, piece_bytes: int) -> Contender:
    memory, counts = mmap.mmap(-1, num_threads * piece_bytes, mmap.MAP_PRIVATE), list[int]()
    memory.madvise(mmap.MADV_HUGEPAGE)  # as our stage has them
    starts = range(0, len(memory), piece_bytes)
    buffers = [memoryview(memory)[start : start + piece_bytes] for start in starts]

    def run() -> None:
        file = os.open(slab, os.O_RDONLY | os.O_DIRECT)
        offsets = iter(range(HEADER_BYTES, HEADER_BYTES + num_bytes, piece_bytes))
        with ThreadPoolExecutor(num_threads) as threads:
            counts.extend(
                threads.map(
                    lambda into: sum(os.preadv(file, [into], at) for at in offsets), buffers
                )
            )
        os.close(file)

    return Contender(run, counts.clear, lambda: sum(counts) == num_bytes)


def _await_files(folder: Path, num_bytes: int) -> None:
    deadline = time.monotonic() + _WRITE_S
    while sum(path.stat().st_size for path in folder.rglob("*.data")) < num_bytes:
        if time.monotonic() > deadline:
            raise BenchmarkError(f"LMCache did not write the request in {_WRITE_S} s")
        time.sleep(0.5)


def _reading(contender: Contender, server: Child, num_bytes: int) -> Contender:
    """A run is right only if the kernel has read that much from the disk for that process."""
    process, before = server.processes()[0], list[int]()

    def prepare() -> None:
        contender.prepare()
        before[:] = [process.io_counters().read_bytes]

    def is_correct() -> bool:
        return contender.is_correct() and process.io_counters().read_bytes - before[0] >= num_bytes

    return replace(contender, prepare=prepare, is_correct=is_correct)
