"""Makes a mapped host tier fast to copy: its page tables filled, and for a GPU, page-locked."""

import logging
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from kvcluster.config.sizes import format_size
from kvcluster.errors import PoolError, one_line
from kvcluster.memory import cuda
from kvcluster.memory.host import HostBuffer

logger = logging.getLogger(__name__)

_REGISTER_PORTABLE = 1


def page_lock(host: HostBuffer, ordinal: int) -> None:
    """Page-locks all of the buffer for as long as it lives, or raises `PoolError`."""
    for start in range(0, host.num_bytes, cuda.PAGE_LOCK_BYTES):
        _prepare_part(host, start, ordinal)


def prepare_in_background(host: HostBuffer, ordinal: int | None) -> None:
    """A large tier takes many seconds. Copies work meanwhile, only more slowly."""
    arguments = weakref.ref(host), host.num_bytes, ordinal  # a dead shard's tier must be free to go
    threading.Thread(target=_prepare, args=arguments, name="kvcluster-lock", daemon=True).start()


def _prepare(reference: weakref.ref[HostBuffer], num_bytes: int, ordinal: int | None) -> None:
    try:
        for start in range(0, num_bytes, cuda.PAGE_LOCK_BYTES):
            if (host := reference()) is None:
                return
            _prepare_part(host, start, ordinal)
            del host
    except PoolError as error:
        logger.warning("loads from the host tier will be slower: %s", str(error))


def _prepare_part(host: HostBuffer, start: int, ordinal: int | None) -> None:
    part = host.array[start : start + cuda.PAGE_LOCK_BYTES]
    host.populate(start, len(part))  # first, since CUDA would hold its own locks while it did this
    if ordinal is None:
        return
    with cuda.on_gpu(ordinal) as runtime:
        try:
            runtime.hostRegister(part.ctypes.data, len(part), _REGISTER_PORTABLE)
        except runtime.CUDARuntimeError as error:
            raise PoolError(
                f"cannot page-lock a host tier of {format_size(host.num_bytes)}: "
                f"{one_line(error)}; lower pool.host_size"
            ) from None
    weakref.finalize(host, _unlock, part, ordinal).atexit = False


def _unlock(part: NDArray[np.uint8], ordinal: int) -> None:
    with cuda.on_gpu(ordinal) as runtime:
        runtime.hostUnregister(part.ctypes.data)  # `part` has kept the memory mapped until now
