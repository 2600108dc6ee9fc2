"""Unix sockets in Linux's abstract namespace, which vanish with their process."""

import contextlib
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator

MAX_CONNECTIONS = 2048
"""To one server, each of which takes a thread there."""
_TURN_POLL_S = 0.01
_CREDENTIALS = struct.Struct("3i")
_connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """A forked child must neither read its parent's replies nor make a dead parent look alive."""
    for sock in list(_connections):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


def connect_local(name: str, timeout_s: float) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    _connections.add(sock)
    try:
        sock.settimeout(timeout_s)
        sock.connect(f"\0{name}")
        _require_own_user(sock)
    except OSError:
        sock.close()
        raise
    return sock


def serve_local(name: str, handle: Callable[[socket.socket], None]) -> "Acceptor":
    def guarded(sock: socket.socket) -> None:
        _require_own_user(sock)
        handle(sock)

    return Acceptor(socket.create_server(f"\0{name}", family=socket.AF_UNIX), guarded)


@contextlib.contextmanager
def take_turn(name: str, timeout_s: float) -> Iterator[None]:
    """One block of this name runs at a time on a machine, unless the wait passes `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    with socket.socket(socket.AF_UNIX) as sock:
        _connections.add(sock)
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                sock.bind(f"\0{name}")
                break
            time.sleep(_TURN_POLL_S)
        yield


def peer_pid(sock: socket.socket) -> int:
    return _credentials(sock)[0]


def _credentials(sock: socket.socket) -> tuple[int, ...]:
    packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(packed)


def _require_own_user(sock: socket.socket) -> None:
    # An abstract socket has no file permissions, so both ends ask the kernel who the other is.
    _, uid, _ = _credentials(sock)
    if 0 not in (uid, os.geteuid()) and uid != os.geteuid():
        raise PermissionError(f"the other end runs as user {uid}, and we as {os.geteuid()}")


class Acceptor:
    """Handles each connection on a thread of its own, so that a stalled one harms no other."""

    def __init__(self, listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        self._listener = listener
        self._handle = handle
        self._closed = False
        self._open: set[socket.socket] = set()
        self._thread = threading.Thread(target=self._accept, name="kvcluster-accept", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        hang_up(self._listener)
        self._thread.join()
        self._listener.close()
        for sock in list(self._open):
            hang_up(sock)

    def _accept(self) -> None:
        while not self._closed:
            try:
                sock, _ = self._listener.accept()
            except OSError:
                time.sleep(0 if self._closed else 0.1)  # out of descriptors, for now
                continue
            if len(self._open) >= MAX_CONNECTIONS:
                sock.close()  # the caller counts a failure at once, where a queue would hold it
                continue
            self._open.add(sock)
            try:
                threading.Thread(target=self._run, args=(sock,), daemon=True).start()
            except RuntimeError:  # out of threads, for now
                self._open.discard(sock)
                sock.close()

    def _run(self, sock: socket.socket) -> None:
        # A broken connection is the caller's failure to count: it sees the same error.
        with sock, contextlib.suppress(OSError):
            try:
                self._handle(sock)
            finally:
                self._open.discard(sock)


def hang_up(sock: socket.socket) -> None:
    """Wakes any thread that waits on the socket, which closing it would not."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def receive_exactly(sock: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    receive_into(sock, memoryview(data))
    return data


def receive_into(sock: socket.socket, view: memoryview) -> None:
    while view:
        received = sock.recv_into(view)
        if not received:
            raise ConnectionResetError("the other end closed the connection")
        view = view[received:]
