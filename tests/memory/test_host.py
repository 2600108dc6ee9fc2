import os

from kvcluster.memory.host import HostMemory


def test_huge_pages_change_no_byte_and_the_memory_stays_shared():
    memory, data = HostMemory.allocate((5 << 20) + 4096), os.urandom(5 << 20)
    os.pwrite(memory.descriptor, data, 0)
    memory.gather_into_huge_pages()
    memory.array[-1] = 7
    assert memory.array[: len(data)].tobytes() == data
    assert os.pread(memory.descriptor, 9, memory.num_bytes - 1) == b"\7"
