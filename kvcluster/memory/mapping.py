"""Shares a shard's pool with other processes on its machine.

Each mapping comes with a connection, which stays silent unless it must relay. The kernel closes
it when either process exits, which is how a shard knows that a writer is dead and not just slow,
and how a client knows that its mapping, which still reads, is of a dead pool.
"""

import logging
import os
import select
import socket
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import DecodeError, msgpack

from kvcluster.errors import MismatchError, PoolError, UnavailableError, one_line
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.host import HostMemory
from kvcluster.memory.relay import Relay, serve_relay
from kvcluster.protocol.records import PROTOCOL_VERSION, require_protocol
from kvcluster.rpc.sockets import Acceptor, connect_local, serve_local

logger = logging.getLogger(__name__)

PoolMemory = HostMemory | DeviceMemory


@dataclass(frozen=True, kw_only=True)
class _Export:
    protocol: int
    incarnation: bytes
    session: bytes
    num_bytes: int
    gpu: str | None
    ipc_handle: bytes


def export_pool(
    name: str,
    memory: PoolMemory,
    gpu: str | None,
    incarnation: bytes,
    on_exit: Callable[[bytes], None],
) -> Acceptor:
    """`on_exit(session)` is called once the process that mapped the pool can no longer write."""
    descriptors = [memory.descriptor] if isinstance(memory, HostMemory) else []
    ipc_handle = memory.ipc_handle() if isinstance(memory, DeviceMemory) else b""

    def hand_over(sock: socket.socket) -> None:
        export = _Export(
            protocol=PROTOCOL_VERSION,
            incarnation=incarnation,
            session=incarnation + os.urandom(8),
            num_bytes=memory.num_bytes,
            gpu=gpu,
            ipc_handle=ipc_handle,
        )
        try:
            socket.send_fds(sock, [msgpack.encode(export)], descriptors)
            serve_relay(sock, memory)
        finally:
            on_exit(export.session)

    return serve_local(f"{name}/pool", hand_over)


class MappedPool:
    """Unmapped and hung up when the last reference goes, and so never under a running copy."""

    def __init__(
        self,
        name: str,
        timeout_s: float,
        *,
        prefault: bool,
        from_gpu: str | None = None,
        or_relay: bool = False,
    ) -> None:
        """Raises `UnavailableError` if the shard is not there, `PoolError` if mapping fails."""
        try:
            self._socket = connect_local(f"{name}/pool", timeout_s)
            weakref.finalize(self, self._socket.close).atexit = False
            message, descriptors, _, _ = socket.recv_fds(self._socket, 4096, 1)
            if not message:
                raise ConnectionResetError("it hung up")
        except OSError as error:
            raise UnavailableError(
                f"{name} is not reachable on this machine: {one_line(error)}"
            ) from None
        try:
            export = _decode(message)
            self.memory: PoolMemory | Relay = _map(export, descriptors, prefault, from_gpu)
        except PoolError as error:
            if not or_relay:
                raise
            logger.warning(
                "%s; %s will copy pages through its socket, which is slower", error, name
            )
            self.memory = Relay(self._socket)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self.incarnation = export.incarnation
        self.session = export.session

    def is_alive(self) -> bool:
        """False once the shard's process has gone, or a relay has hung up."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return not poller.poll(0)


def _decode(message: bytes) -> _Export:
    try:
        export = msgpack.decode(message, type=_Export)
    except DecodeError as error:
        raise MismatchError(f"protocol: the shard's greeting is unreadable: {error}") from None
    require_protocol(export.protocol)
    return export


def _map(
    export: _Export, descriptors: list[int], prefault: bool, from_gpu: str | None
) -> PoolMemory:
    if export.gpu is not None:
        return DeviceMemory.open(export.ipc_handle, export.num_bytes, from_gpu or export.gpu)
    try:
        return HostMemory(os.dup(descriptors[0]), export.num_bytes, prefault)
    except (OSError, IndexError) as error:
        raise PoolError(f"cannot map the pool's shared memory: {one_line(error)}") from None
