import contextlib
import queue
import subprocess
import sys
import uuid

import pytest

from kvcluster.errors import MismatchError, PoolError, UnavailableError
from kvcluster.memory.device import require_fit
from kvcluster.memory.extents import Extent
from kvcluster.memory.host import HostMemory
from kvcluster.memory.mapping import MappedPool, export_pool
from kvcluster.rpc.sockets import serve_local
from tests.builders import eventually

PRELUDE = "import sys; from kvcluster.memory.mapping import *\n"


@pytest.fixture
def name():
    return f"kvcluster-test/{uuid.uuid4().hex}"


@contextlib.contextmanager
def process_that_ran(code):
    command = [sys.executable, "-c", f"{PRELUDE}{code}\nprint(flush=True); sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def test_a_shard_sees_a_writers_bytes_and_then_its_death(name):
    memory, exits = HostMemory.allocate(4096), queue.Queue()
    code = f"pool = MappedPool({name!r}, 60, prefault=True); pool.memory.array[7] = 42"
    with (
        contextlib.closing(export_pool(name, memory, None, b"first", exits.put)),
        process_that_ran(code) as writer,
    ):
        assert memory.array[7] == 42
        assert exits.empty()
        writer.kill()
        assert exits.get(timeout=60).startswith(b"first")


def test_a_client_sees_the_shard_die_though_the_mapping_still_reads(name):
    code = (
        "memory = HostMemory.allocate(4096); memory.array[7] = 42\n"
        f"export_pool({name!r}, memory, None, b'first', print)"
    )
    with process_that_ran(code) as shard:
        pool = MappedPool(name, 60, prefault=False)
        assert pool.is_alive()
        assert pool.incarnation == b"first"
        shard.kill()
        eventually(lambda: not pool.is_alive())
    assert pool.memory.array[7] == 42
    with pytest.raises(UnavailableError, match="not reachable"):
        MappedPool(name, 60, prefault=False)


def test_dropping_a_mapping_ends_its_session_alone(name):
    exits = queue.Queue()
    with contextlib.closing(export_pool(name, HostMemory.allocate(64), None, b"i", exits.put)):
        kept, dropped = (MappedPool(name, 60, prefault=False) for _ in "ab")
        session = dropped.session
        del dropped
        assert exits.get(timeout=60) == session != kept.session
        assert kept.is_alive()


def test_an_unreadable_greeting_is_a_protocol_mismatch(name):
    with (
        contextlib.closing(serve_local(f"{name}/pool", lambda sock: sock.sendall(b"hello"))),
        pytest.raises(MismatchError, match="protocol"),
    ):
        MappedPool(name, 60, prefault=False)


def test_pages_are_copied_between_pools():
    theirs, ours = HostMemory.allocate(8), HostMemory.allocate(8)
    theirs.array[:] = range(1, 9)
    source, destination = ([Extent(at, 2) for at in each] for each in ((0, 2, 6), (4, 6, 0)))
    ours.copy_from(theirs, source, destination)
    assert ours.array.tolist() == [7, 8, 0, 0, 1, 2, 3, 4]


def test_a_pool_that_does_not_fit_is_refused_with_both_sizes():
    with pytest.raises(PoolError, match=r"512 TiB does not fit in /dev/shm, which has .* free"):
        HostMemory.allocate(1 << 49)
    with pytest.raises(PoolError, match=r"7 GiB, with 2 GiB for NCCL .* GPU-1, which has 8 GiB"):
        require_fit(7 << 30, 2 << 30, 8 << 30, "GPU-1")
