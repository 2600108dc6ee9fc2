"""The top level of `cupy`: arrays, and kernels that run through their host build."""

import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kvcluster.copy.kernels import SOURCE
from tests.cuda_double import cuda
from tests.cuda_double.machine import this_thread
from tests.cuda_double.queues import Work, bytes_at

__all__ = ["RawKernel", "asarray", "cuda", "ndarray", "zeros"]

_MAX_GRID_Y, _MAX_THREADS = 65_535, 1024


def build_kernels(folder):
    """Returns kernels.cu as a library for the host, where a misaligned word traps too."""
    (folder / "kernels.cu").write_text(SOURCE)
    source = Path(__file__).parents[1] / "copy" / "kernels_on_host.cpp"
    checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    command = ["g++", "-O1", "-shared", "-fPIC", *checks, "-I", folder, source]
    subprocess.run([*command, "-o", folder / "host.so"], check=True)
    return ctypes.CDLL(str(folder / "host.so"))


class ndarray:  # noqa: N801
    def _fill(self, values):
        """Queues its first contents on the current stream."""
        thread = this_thread()
        raw = cuda.collected_memory("array", values.nbytes, thread.context())
        self._array = array = raw.view(values.dtype).reshape(values.shape)
        self.data = SimpleNamespace(ptr=raw.ctypes.data)
        thread.process.regions[self.data.ptr].backing = values.tobytes()
        cuda.current_queue().add(Work(lambda: np.copyto(array, values), [raw]))
        return self

    def get(self):
        cuda.current_queue().synchronize()
        return self._array.copy()


def asarray(a):
    return ndarray()._fill(np.array(a))


def zeros(shape, dtype=float):
    return ndarray()._fill(np.zeros(shape, dtype))


class RawKernel:
    def __init__(self, code, name):
        assert code == SOURCE
        self._name = name

    def __call__(self, grid, block, args):
        process = this_thread().process
        if min(grid) < 1 or grid[1] > _MAX_GRID_Y or block[0] > _MAX_THREADS:
            raise process.misuse(f"launched a grid of {grid}, with blocks of {block}")
        pointers = [_pointer(process, each) for each in args[:3]]
        if self._name == "checksum_pages":
            flag, targets = 0, _checksum_targets(process, grid, *pointers)
        elif type(args[3]) is np.int32:
            flag = int(args[3])
            targets = _copy_targets(process, grid, *pointers, flag)
        else:
            raise process.misuse("gave a kernel a flag that is not 32 bits wide")
        library, name = process.machine.kernels, self._name

        def run():
            for pointer in pointers:
                process.require_on_gpu(pointer, 1, "a kernel freed memory or")
            library.launch(library[name], *grid, *block, *map(ctypes.c_void_p, pointers), flag)

        process.launches.append(name)
        cuda.current_queue().add(Work(run, targets))


def _pointer(process, argument):
    if isinstance(argument, ndarray):
        return argument.data.ptr
    if type(argument) is not np.uint64:
        raise process.misuse(f"gave a kernel a {type(argument).__name__} as an address")
    return int(argument)


def _on_gpu(process, start, size):
    process.require_on_gpu(start, size, "a kernel")
    return bytes_at(start, size)


def _table(process, start, rows, columns):
    """Reads a table whose upload may still be queued."""
    region = process.require_on_gpu(start, rows * columns * 8, "a kernel")
    table = np.frombuffer(region.backing, np.int64, rows * columns, start - region.start)
    return table.reshape(rows, columns).tolist()


def _checksum_targets(process, grid, pool, pages, sums):
    for offset, size, _ in _table(process, pages, grid[0], 3):
        _on_gpu(process, pool + offset, size)
    return [_on_gpu(process, sums, 8 * grid[0])]


def _copy_targets(process, grid, pool, planes, pages, to_pool):
    """Checks the bounds of all that the kernel will touch, and returns what it will write."""
    pages, targets = _table(process, pages, grid[0], 2), []
    for plane in _table(process, planes, grid[1], 10):
        address, block_stride, token_stride, head_stride, tokens, heads, piece, start = plane[:8]
        page_span = (tokens - 1) * plane[8] + (heads - 1) * plane[9] + piece
        span = (tokens - 1) * token_stride + (heads - 1) * head_stride + piece
        shape, strides = (tokens, heads, piece), (token_stride, head_stride, 1)
        for offset, block in pages:
            in_pool = _on_gpu(process, pool + offset + start, page_span)
            in_engine = _on_gpu(process, address + block * block_stride, span)
            targets.append(in_pool if to_pool else as_strided(in_engine, shape, strides))
    return targets
