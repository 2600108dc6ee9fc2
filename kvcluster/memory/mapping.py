"""Shares a shard's media with other processes on its machine.

Their mappings come over one connection, which then stays silent unless it must relay. The kernel
closes it when either process exits. That is how a shard knows that a writer is dead and not just
slow, and how a client knows that its mappings, which still read, are of a dead shard.
"""

import os
import select
import socket
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from msgspec import DecodeError, msgpack

from kvcluster.errors import MismatchError, PoolError, UnavailableError, one_line
from kvcluster.memory.device import DeviceMemory, ordinal_of
from kvcluster.memory.host import HostMemory
from kvcluster.memory.relay import MAP, REQUEST, Relay, RelayLine, serve_copy
from kvcluster.protocol.version import PROTOCOL_VERSION, require_protocol
from kvcluster.rpc.sockets import Acceptor, connect_local, hang_up, receive_exactly, serve_local

Shareable = HostMemory | DeviceMemory
Message = TypeVar("Message")


@dataclass(frozen=True, kw_only=True)
class _Greeting:
    protocol: int
    incarnation: bytes = b""
    session: bytes = b""


@dataclass(frozen=True)
class _Export:
    num_bytes: int
    gpu: str | None = None
    ipc_handle: bytes = b""


def export_media(
    name: str,
    media: Mapping[int, Shareable],
    gpu: str | None,
    incarnation: bytes,
    on_exit: Callable[[bytes], None],
) -> Acceptor:
    """`media` may grow later. `on_exit(session)` is called once that process cannot write."""

    def serve(sock: socket.socket) -> None:
        session = incarnation + os.urandom(8)
        greeting = _Greeting(protocol=PROTOCOL_VERSION, incarnation=incarnation, session=session)
        try:
            sock.sendall(msgpack.encode(greeting))
            while True:
                operation, number, count = REQUEST.unpack(receive_exactly(sock, REQUEST.size))
                if (medium := media.get(number)) is None:
                    raise ConnectionError("there is no such medium")
                if operation != MAP:
                    serve_copy(sock, medium, operation, count)
                elif isinstance(medium, HostMemory):
                    export = _Export(medium.num_bytes)
                    socket.send_fds(sock, [msgpack.encode(export)], [medium.descriptor])
                else:
                    export = _Export(medium.num_bytes, gpu, medium.ipc_handle())
                    sock.sendall(msgpack.encode(export))
        finally:
            on_exit(session)

    return serve_local(f"{name}/pool", serve)


class MediaConnection:
    """It hangs up when the last reference goes, so hold one during every copy."""

    def __init__(self, name: str, timeout_s: float) -> None:
        """Raises `UnavailableError` if the shard is not there."""
        self._name = name
        try:
            self._line = RelayLine(connect_local(f"{name}/pool", timeout_s))
        except OSError as error:
            raise self._unreachable(error) from None
        weakref.finalize(self, self._line.socket.close).atexit = False
        greeting, _ = self._exchange(b"", _Greeting)
        require_protocol(greeting.protocol)
        self.incarnation, self.session = greeting.incarnation, greeting.session

    @property
    def is_broken(self) -> bool:
        """True once a relayed copy has failed."""
        return self._line.is_broken

    def map(self, number: int, *, prefault: bool, from_gpu: str | None = None) -> Shareable:
        """Raises `PoolError` if this process cannot map that medium."""
        export, descriptors = self._exchange(REQUEST.pack(MAP, number, 0), _Export)
        if export.gpu is not None:
            ordinal = ordinal_of(from_gpu or export.gpu)
            return DeviceMemory.open(export.ipc_handle, export.num_bytes, ordinal)
        try:
            return HostMemory(descriptors[0], export.num_bytes, prefault)
        except (OSError, IndexError) as error:
            raise PoolError(f"cannot map the shard's shared memory: {one_line(error)}") from None

    def relay(self, number: int) -> Relay:
        return Relay(self._line, number)

    def is_alive(self) -> bool:
        """False once the shard's process has gone, or a relay has hung up."""
        poller = select.poll()
        poller.register(self._line.socket, select.POLLRDHUP)
        return not poller.poll(0)

    def _exchange(self, request: bytes, answer: type[Message]) -> tuple[Message, list[int]]:
        with self._line.lock:
            try:
                self._line.socket.sendall(request)
                message, descriptors, _, _ = socket.recv_fds(self._line.socket, 4096, 1)
                if not message:
                    raise ConnectionResetError("it hung up")
            except OSError as error:
                hang_up(self._line.socket)  # a late answer must never be read as the next one
                raise self._unreachable(error) from None
        try:
            return msgpack.decode(message, type=answer), descriptors
        except DecodeError as error:
            raise MismatchError(f"protocol: the shard's greeting is unreadable: {error}") from None

    def _unreachable(self, error: OSError) -> UnavailableError:
        return UnavailableError(f"{self._name} is not reachable on this machine: {one_line(error)}")
