"""Copies pages from one medium to another, or within one."""

from kvcluster.copy import host_copy
from kvcluster.errors import PoolError
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.extents import joint_runs
from kvcluster.memory.host import HostBuffer
from kvcluster.memory.medium import Slots


def copy_between(source: Slots, destination: Slots) -> None:
    """Returns when the hardware has finished. No destination may overlap a source."""
    origin, target, size = source.medium, destination.medium, source.page_bytes
    if isinstance(origin, HostBuffer) and isinstance(target, HostBuffer):
        host_copy.copy_slots(target.array, destination.offsets, origin.array, source.offsets, size)
        return
    assert isinstance(origin, HostBuffer | DeviceMemory)
    assert isinstance(target, HostBuffer | DeviceMemory)
    for slots in (source, destination):
        if min(slots.offsets) < 0 or max(slots.offsets) + size > slots.medium.num_bytes:
            raise PoolError(f"a page lies outside its medium's {slots.medium.num_bytes} bytes")
    device = next(each for each in (target, origin) if isinstance(each, DeviceMemory))
    reads, writes = joint_runs(source.offsets, destination.offsets, size)
    device.copy(target.pointer, writes, origin.pointer, reads)
