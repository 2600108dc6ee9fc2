"""How a thread selects a GPU, and the copies that the copy engine makes there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kvcluster.errors import PoolError
from kvcluster.memory.extents import Extent

PAGE_LOCK_BYTES = 256 << 20
"""Host memory is page-locked in parts of this size, and CUDA refuses a copy that spans two."""


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise PoolError(
            "a GPU pool needs cupy; install kvcluster's cuda12 or cuda13 extra"
        ) from None
    return cupy


@contextmanager
def on_gpu(ordinal: int) -> Iterator[Any]:
    """Selects a GPU for the block, and gives cupy's runtime.

    Leaving `with cupy.cuda.Device(n)` would select GPU 0 on a new thread, and so open a context
    there. This only goes back to a context that the thread already had.
    """
    cuda = import_cupy().cuda
    previous = cuda.driver.ctxGetCurrent()
    cuda.runtime.setDevice(ordinal)
    try:
        yield cuda.runtime
    finally:
        if previous:
            cuda.driver.ctxSetCurrent(previous)


def queue_copies(
    stream: int, to: int, destination: Sequence[Extent], base: int, source: Sequence[Extent]
) -> None:
    """Queues a copy for each pair of extents, which are relative to the addresses `to` and `base`.

    The copy engine runs them, so they take no compute from an engine on the same GPU.
    """
    runtime = import_cupy().cuda.runtime
    for (origin, size), (target, _) in zip(source, destination, strict=True):
        while size:
            part = min(size, *(PAGE_LOCK_BYTES - at % PAGE_LOCK_BYTES for at in (origin, target)))
            runtime.memcpyAsync(to + target, base + origin, part, runtime.memcpyDefault, stream)
            origin, target, size = origin + part, target + part, size - part
