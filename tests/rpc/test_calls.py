import threading
import uuid
from typing import Protocol

import pytest

from kvcluster.errors import MismatchError, PoolError, UnavailableError
from kvcluster.rpc.calls import Channel, serve
from kvcluster.rpc.sockets import connect_local


class Api(Protocol):
    def echo(self, pair: tuple[int, bytes]) -> tuple[int, bytes]: ...
    def refuse(self) -> None: ...
    def stall(self) -> tuple[int, bytes]: ...


class Target:
    def __init__(self):
        self.resume = threading.Event()

    def echo(self, pair):
        return pair

    def refuse(self):
        raise PoolError("no room")

    def stall(self):
        self.resume.wait()
        return 0, b"late"

    def unlisted(self):
        return "reached"


@pytest.fixture
def served():
    name, target = uuid.uuid4().hex, Target()
    server, channel = serve(name, Api, target), Channel(name)
    yield name, target, channel
    channel.close()
    server.close()


def test_results_and_errors_keep_their_types(served):
    api = served[2].bind(Api, 10)
    assert api.echo((1, b"x" * 10**6)) == (1, b"x" * 10**6)
    with pytest.raises(PoolError, match="no room"):
        api.refuse()


def test_only_the_interface_is_served(served):
    api = served[2].bind(Api, 10)
    for call in (api.unlisted, lambda: api.echo("text")):
        with pytest.raises(MismatchError, match="protocol"):
            call()


def test_a_late_reply_is_not_taken_for_the_next(served):
    _, target, channel = served
    with pytest.raises(UnavailableError, match="stall"):
        channel.bind(Api, 0.05).stall()
    target.resume.set()
    assert channel.bind(Api, 10).echo((1, b"")) == (1, b"")


@pytest.mark.parametrize("garbage", [b"\xff\xff\xff\xff", b"\x01\0\0\0\xc1"])
def test_garbage_ends_only_its_own_connection(served, garbage):
    name, _, channel = served
    with connect_local(name, 10) as sock:
        sock.sendall(garbage)
        assert sock.recv(1) == b""
    assert channel.bind(Api, 10).echo((1, b"")) == (1, b"")
