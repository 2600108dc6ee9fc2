"""One contiguous buffer between two processes, with nothing of ours in the way."""

import contextlib
import multiprocessing
import os
import socket
from collections.abc import Callable, Iterator
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.race import BenchmarkError, Contender

_PATIENCE_S = 120


@contextlib.contextmanager
def raw_tcp(num_bytes: int) -> Iterator[Contender]:
    expected, received = _payload(num_bytes), np.zeros(num_bytes, np.uint8)
    with (
        _process(_send_over_tcp, num_bytes) as sender,
        socket.create_connection(_answer(sender)) as sock,
    ):

        def run() -> None:
            sock.sendall(b"\1")
            sock.recv_into(received.data, num_bytes, socket.MSG_WAITALL)

        yield Contender(run, lambda: received.fill(0), lambda: np.array_equal(received, expected))


@contextlib.contextmanager
def bare_nccl(num_bytes: int, from_gpu: int, to_gpu: int) -> Iterator[Contender]:
    with _process(_nccl_end, num_bytes, from_gpu, None) as sender:
        unique_id = _answer(sender)
        with _process(_nccl_end, num_bytes, to_gpu, unique_id) as receiver:

            def ask(command: str, *ends: Connection) -> bool:
                for end in ends:
                    end.send(command)
                answers = [_answer(end) for end in ends]
                return all(answers)

            yield Contender(
                lambda: ask("move", sender, receiver),
                lambda: ask("clear", receiver),
                lambda: ask("check", receiver),
            )


def _payload(num_bytes: int) -> NDArray[np.uint8]:
    return np.random.default_rng(0).integers(0, 1 << 63, num_bytes // 8).view(np.uint8)


@contextlib.contextmanager
def _process(target: Callable[..., None], *arguments: object) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=target, args=(theirs, *arguments))
    with theirs:
        process.start()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def _answer(pipe: Connection) -> Any:
    with contextlib.suppress(EOFError):
        if pipe.poll(_PATIENCE_S):
            return pipe.recv()
    raise BenchmarkError("a baseline's process did not answer")


def _send_over_tcp(parent: Connection, num_bytes: int) -> None:
    payload = _payload(num_bytes)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        parent.send(listener.getsockname())
        sock, _ = listener.accept()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    while sock.recv(1):
        sock.sendall(payload.data)


def _nccl_end(parent: Connection, num_bytes: int, gpu: int, unique_id: bytes | None) -> None:
    """The end that is given no id makes one, and sends."""
    rank = int(unique_id is not None)
    # As for local mode's nodes: two hosts to NCCL, which then takes its network path.
    os.environ.update(NCCL_HOSTID=f"bare-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    cupy, nccl = import_module("cupy"), import_module("cupy.cuda.nccl")
    cupy.cuda.Device(gpu).use()
    if unique_id is None:
        unique_id = nccl.get_unique_id()
        parent.send(unique_id)
    communicator = nccl.NcclCommunicator(2, unique_id, rank)
    operation = communicator.recv if rank else communicator.send
    payload, stream = _payload(num_bytes), cupy.cuda.get_current_stream()
    buffer = cupy.asarray(payload)
    while command := parent.recv():
        if command == "move":
            operation(buffer.data.ptr, num_bytes, nccl.NCCL_UINT8, 1 - rank, stream.ptr)
        elif command == "clear":
            buffer.data.memset(0, num_bytes)
        stream.synchronize()
        parent.send(command != "check" or np.array_equal(buffer.get(), payload))
