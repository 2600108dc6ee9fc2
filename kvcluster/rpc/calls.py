"""Serves an interface's methods over a local socket, and calls them from another process.

An interface is a `Protocol`. Its annotations decode the arguments and the result from
MessagePack, so nothing read from a socket is unpickled. Arguments are positional.
"""

import logging
import socket
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, cast, get_type_hints

import msgspec
from msgspec import msgpack

from kvcluster import errors
from kvcluster.rpc.sockets import Acceptor, connect_local, hang_up, receive_exactly, serve_local

logger = logging.getLogger(__name__)

MAX_FRAME_BYTES = 64 << 20
_MAX_IDLE = 32
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_LENGTH = struct.Struct("<I")
# A call is (method, arguments). A reply is ("", result) or (error class, message).
_ENVELOPE = msgpack.Decoder(tuple[str, msgspec.Raw])
_ERRORS = {name: each for name, each in vars(errors).items() if isinstance(each, type)}

Interface = TypeVar("Interface")


def serve(name: str, interface: type, target: object) -> Acceptor:
    """Answers calls to `interface` with the methods of `target`, until closed."""

    def answer_all(sock: socket.socket) -> None:
        while True:
            _send(sock, _answer(interface, target, *_receive(sock)))

    return serve_local(name, answer_all)


def proxy(interface: Callable[..., Interface], call: Callable[..., Any]) -> Interface:
    """An object on which `method(*arguments)` is `call("method", *arguments)`."""

    return cast(Interface, _Proxy(call))


class _Proxy:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)


class Channel:
    """Connections to one server. Safe from many threads: each call has a connection to itself."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._idle: list[socket.socket] = []
        self._busy: set[socket.socket] = set()

    def bind(self, interface: Callable[..., Interface], timeout_s: float) -> Interface:
        """Its methods raise what the server raised, or `UnavailableError` after `timeout_s`."""
        return proxy(interface, partial(self._call, interface, timeout_s))

    def interrupt(self) -> None:
        """Makes the calls that are waiting fail now. The server may still carry them out."""
        for sock in list(self._busy):
            hang_up(sock)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for sock in idle:
            sock.close()

    def _call(self, interface: Any, timeout_s: float, method: str, *arguments: object) -> Any:
        try:
            error_class, body = self._exchange((method, arguments), timeout_s)
        except OSError as error:
            self.close()  # the idle connections went to the same process
            raise errors.UnavailableError(
                f"{self._name} did not answer {method}: {errors.one_line(error)}"
            ) from None
        try:
            if not error_class:
                return _decoders(interface)[method][1].decode(body)
            message = msgpack.decode(body, type=str)
        except _UNREADABLE as error:
            raise errors.MismatchError(f"protocol: bad reply to {method}: {error}") from None
        raise _ERRORS.get(error_class, errors.KVClusterError)(message)

    def _exchange(self, call: object, timeout_s: float) -> tuple[str, msgspec.Raw]:
        sock = self._take_idle() or connect_local(self._name, timeout_s)
        self._busy.add(sock)
        try:
            sock.settimeout(timeout_s)
            _send(sock, call)
            reply = _receive(sock)
        except BaseException:
            sock.close()  # a late reply must never be read as the next call's
            raise
        finally:
            self._busy.discard(sock)
        if len(self._idle) < _MAX_IDLE:
            self._idle.append(sock)
        else:
            sock.close()
        return reply

    def _take_idle(self) -> socket.socket | None:
        try:
            while (sock := self._idle.pop()).fileno() < 0:  # closed by a fork
                pass
        except IndexError:
            return None
        return sock


@cache
def _decoders(interface: type) -> dict[str, tuple[msgpack.Decoder[Any], msgpack.Decoder[Any]]]:
    """For each method, the decoders of its arguments and of its result."""
    decoders = {}
    for name, method in vars(interface).items():
        if not name.startswith("_"):
            hints = get_type_hints(method)
            result = hints.pop("return")
            arguments = tuple.__class_getitem__(tuple(hints.values()))
            decoders[name] = (msgpack.Decoder(arguments), msgpack.Decoder(result))
    return decoders


def _answer(interface: type, target: object, method: str, body: msgspec.Raw) -> tuple[str, object]:
    try:
        arguments = _decoders(interface)[method][0].decode(body)
    except (KeyError, *_UNREADABLE) as error:
        return errors.MismatchError.__name__, f"protocol: bad call to {method[:80]!r}: {error}"
    try:
        return "", getattr(target, method)(*arguments)
    except errors.KVClusterError as error:
        return type(error).__name__, str(error)
    except Exception as error:
        logger.exception("%s failed", method)
        return errors.UnavailableError.__name__, f"{method} failed: {errors.one_line(error)}"


def _send(sock: socket.socket, message: object) -> None:
    body = msgpack.encode(message)
    _require_fit(len(body))
    sock.sendall(_LENGTH.pack(len(body)) + body)


def _receive(sock: socket.socket) -> tuple[str, msgspec.Raw]:
    (size,) = _LENGTH.unpack(receive_exactly(sock, _LENGTH.size))
    _require_fit(size)
    try:
        return _ENVELOPE.decode(receive_exactly(sock, size))
    except _UNREADABLE as error:
        raise ConnectionError(f"a malformed frame: {error}") from None


def _require_fit(size: int) -> None:
    if size > MAX_FRAME_BYTES:
        raise ConnectionError(f"a frame of {size} bytes exceeds the limit of {MAX_FRAME_BYTES}")
