import contextlib

import pytest

from kvcluster.transport.nccl import ring
from tests.transport.simulated_nccl import HALF_BYTES, World


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def world(monkeypatch):
    """A simulated fabric with a small ring. Any misuse of NCCL fails the test."""
    monkeypatch.setattr(ring, "HALF_BYTES", HALF_BYTES)
    world = World()
    yield world
    world.end()
    assert not world.misuses
