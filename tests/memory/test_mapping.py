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
from kvcluster.memory.mapping import MediaConnection, export_media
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
    code = f"shard = MediaConnection({name!r}, 60); shard.map(0, prefault=True).array[7] = 42"
    with (
        contextlib.closing(export_media(name, {0: memory}, None, b"first", exits.put)),
        process_that_ran(code) as writer,
    ):
        assert memory.array[7] == 42
        assert exits.empty()
        writer.kill()
        assert exits.get(timeout=60).startswith(b"first")


def test_a_client_sees_the_shard_die_though_the_mapping_still_reads(name):
    code = (
        "memory = HostMemory.allocate(4096); memory.array[7] = 42\n"
        f"export_media({name!r}, {{0: memory}}, None, b'first', print)"
    )
    with process_that_ran(code) as shard:
        connection = MediaConnection(name, 60)
        memory = connection.map(0, prefault=False)
        assert connection.is_alive()
        assert connection.incarnation == b"first"
        shard.kill()
        eventually(lambda: not connection.is_alive())
    assert memory.array[7] == 42
    with pytest.raises(UnavailableError, match="not reachable"):
        MediaConnection(name, 60)


def test_dropping_a_connection_ends_its_session_alone(name):
    exits = queue.Queue()
    with contextlib.closing(export_media(name, {}, None, b"i", exits.put)):
        kept, dropped = (MediaConnection(name, 60) for _ in "ab")
        session = dropped.session
        del dropped
        assert exits.get(timeout=60) == session != kept.session
        assert kept.is_alive()


def test_an_unreadable_greeting_is_a_protocol_mismatch(name):
    def greet(sock):
        sock.sendall(b"hello")
        sock.recv(1)  # a hang-up that came first would be reported instead

    with (
        contextlib.closing(serve_local(f"{name}/pool", greet)),
        pytest.raises(MismatchError, match="protocol"),
    ):
        MediaConnection(name, 60)


def test_each_medium_is_shared_under_its_number_also_one_that_comes_later(name):
    media = {0: HostMemory.allocate(64)}
    with contextlib.closing(export_media(name, media, None, b"i", id)):
        connection = MediaConnection(name, 60)
        media[-1] = HostMemory.allocate(128)
        mapped = {number: connection.map(number, prefault=False) for number in media}
        mapped[-1].array[5] = 42
        assert [each.num_bytes for each in mapped.values()] == [64, 128]
        assert [each.array[5] for each in media.values()] == [0, 42]
        with pytest.raises(UnavailableError, match="hung up"):
            connection.map(1, prefault=False)


def test_a_relay_copies_both_ways_and_stays_inside_its_medium(name):
    media = {0: HostMemory.allocate(8), 1: HostMemory.allocate(8)}
    with contextlib.closing(export_media(name, media, None, b"i", id)):
        connection, read = MediaConnection(name, 60), bytearray(3)
        relay = connection.relay(1)
        relay.move([Extent(6, 2), Extent(0, 1)], [memoryview(b"\1\2\3")], to_pool=True)
        relay.move([Extent(0, 1), Extent(6, 2)], [memoryview(read)], to_pool=False)
        assert read == b"\3\1\2"
        with pytest.raises(UnavailableError, match="a copy through the shard failed"):
            relay.move([Extent(7, 2)], [memoryview(b"\7\7")], to_pool=True)
        assert connection.is_broken
    assert media[1].array.tolist() == [3, 0, 0, 0, 0, 0, 1, 2]
    assert not media[0].array.any()


def test_a_pool_that_does_not_fit_is_refused_with_both_sizes():
    with pytest.raises(PoolError, match=r"512 TiB does not fit in /dev/shm, which has .* free"):
        HostMemory.allocate_pool(1 << 49)
    with pytest.raises(PoolError, match=r"host tier of 512 TiB does not fit in memory, .* free"):
        HostMemory.allocate(1 << 49)
    with pytest.raises(PoolError, match=r"7 GiB, with 2 GiB for NCCL .* GPU-1, which has 8 GiB"):
        require_fit(7 << 30, 2 << 30, 8 << 30, "GPU-1")
