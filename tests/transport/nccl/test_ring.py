from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvcluster.store.records import POOL
from kvcluster.transport.nccl import ring
from kvcluster.transport.nccl.ring import Ring
from tests.transport.owners import after_copy, slots_at
from tests.transport.simulated_nccl import HALF_BYTES, HOST, PAGE, Device, noisy_media


class Tape:
    """A link that keeps what is sent, and gives it to a later receiver.

    NCCL may touch a piece at any time from its post to the wait, so this does it at either end.
    """

    def __init__(self, is_eager):
        self.events, self.messages, self.sizes = [], [], {True: [], False: []}
        self._is_eager, self._posted = is_eager, []

    def post(self, medium, pieces, sending):
        self.events.append("post")
        self.sizes[sending].append([size for _, size in pieces])
        self._posted += [(sending, medium.array[at : at + size]) for at, size in pieces]
        if self._is_eager:
            self._move()

    def wait(self):
        self.events.append("wait")
        self._move()

    def _move(self):
        posted, self._posted = self._posted, []
        for sending, piece in posted:
            if sending:
                self.messages.append(piece.copy())
            else:
                piece[:] = self.messages.pop(0)


class Rings:
    def __init__(self, world):
        self.devices = Device(world), Device(world)
        self._sender, self._receiver = map(Ring, self.devices)

    def move(self, tape, slots, into, tier=HOST, medium=HOST, page_bytes=PAGE):
        """Sends the pages and receives them, and checks their bytes and checksums."""
        source = slots_at(noisy_media(40 * page_bytes, 0)[tier], slots, page_bytes)
        destination = slots_at(noisy_media(40 * page_bytes, 1)[medium], into, page_bytes)
        keys, expected = [b"%d" % slot for slot in slots], after_copy(source, destination)
        framing = self._receiver.framing(source.offsets if tier == POOL else None, destination)
        sent = self._sender.send(tape, keys, source, framing, tape.wait)
        tape.events.append("|")
        assert self._receiver.receive(tape, keys, destination, framing, tape.wait) == sent
        assert len(set(sent)) == len(keys)
        assert np.array_equal(destination.medium.array, expected)


@pytest.fixture
def rings(world):
    return Rings(world)


@st.composite
def places(draw, count):
    """Different slots, in which runs of neighbours are common."""
    starts = sorted({0, *draw(st.lists(st.integers(0, 39), max_size=20))})
    runs = draw(st.permutations(list(map(range, starts, [*starts[1:], 40]))))
    return [slot for run in runs for slot in run][:count]


TIERS = st.sampled_from([POOL, HOST])


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(1, 30).flatmap(lambda count: st.tuples(places(count), places(count))),
    st.tuples(TIERS, TIERS),
    st.sampled_from([1, 33, PAGE, HALF_BYTES - 1, HALF_BYTES, HALF_BYTES + 1, 1000]),
    st.booleans(),
)
def test_any_range_arrives_in_messages_of_matching_sizes(rings, slots, tiers, page_bytes, is_eager):
    tape = Tape(is_eager)
    rings.move(tape, *slots, *tiers, page_bytes)
    assert tape.sizes[True] == tape.sizes[False]


@pytest.mark.parametrize(
    ("tier", "medium", "pages_in_messages"),
    [
        (POOL, POOL, [[2, 3, 4]]),
        (POOL, HOST, [[2, 2], [4], [1]]),
        (HOST, POOL, [[4], [1, 3], [1]]),
        (HOST, HOST, [[4], [4], [1]]),
    ],
)
def test_a_message_ends_only_at_a_batch_or_a_gap_in_gpu_memory(
    rings, tier, medium, pages_in_messages
):
    tape = Tape(is_eager=False)
    rings.move(tape, [0, 1, *range(10, 17)], [*range(5), *range(20, 24)], tier, medium)
    assert [[size // PAGE for size in batch] for batch in tape.sizes[True]] == pages_in_messages
    ring_bytes = {POOL: [], HOST: [2 * HALF_BYTES]}
    assert [each.allocations for each in rings.devices] == [ring_bytes[tier], ring_bytes[medium]]


def test_one_batch_is_copied_while_another_is_on_the_wire(rings, monkeypatch):
    def noted(copy, *slots):
        tape.events.append("copy")
        copy(*slots)

    tape = Tape(is_eager=False)
    monkeypatch.setattr(ring, "copy_between", partial(noted, ring.copy_between))
    rings.move(tape, range(12), range(12))
    assert " ".join(tape.events).split(" | ") == [
        "copy post copy wait post copy wait post wait",
        "post wait post copy wait post copy wait copy",
    ]


def test_the_ring_is_kept_and_grows_only_for_a_page_larger_than_a_half(rings):
    for page_bytes in (PAGE, HALF_BYTES, 1000, PAGE, 1000):
        rings.move(Tape(is_eager=False), range(9), range(9), page_bytes=page_bytes)
    assert [each.allocations for each in rings.devices] == [[2 * HALF_BYTES, 2000]] * 2
