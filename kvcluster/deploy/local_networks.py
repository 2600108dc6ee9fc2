"""Lets each local node have a network namespace of its own, so that a test can cut real links."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

CLONE_NEWNET = 0x40000000
OWN_NAMESPACE = "/proc/thread-self/ns/net"


@dataclass(frozen=True)
class Network:
    namespace: str
    """A file that stands for it."""
    address: str
    """The node's, in there."""


@contextmanager
def inside(namespace: str) -> Iterator[None]:
    """Moves this thread there for the block. What it starts or opens meanwhile stays there."""
    with open(OWN_NAMESPACE) as home, open(namespace) as away:
        _enter(away.fileno())
        try:
            yield
        finally:
            _enter(home.fileno())


def _enter(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
