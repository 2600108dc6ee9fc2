import random

import pytest

from kvcluster.errors import PoolError
from kvcluster.pool.allocator import Allocator
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.pool.specs import OpaqueSpec
from tests.pool.invariants import check_allocator


class Pool:
    """An allocator over real bytes, which holds every move to the mover's contract."""

    def __init__(self, page_bytes, total_bytes):
        directions = ["up", *["float"] * (len(page_bytes) - 2), "down"]
        specs = [
            OpaqueSpec(name=str(n), layers=1, shape=(size,), grows=grows)
            for n, (size, grows) in enumerate(zip(page_bytes, directions, strict=True))
        ]
        self.sizes = page_bytes
        self.allocator = Allocator(PoolGeometry.of(specs, total_bytes, 1), self.move)
        self.raw = bytearray(total_bytes)
        self.contents, self.immovable = {}, {}
        self.random = random.Random(0)
        self.failure_rate = 0

    def move(self, moves):
        read = {byte for m in moves for byte in range(m.source, m.source + m.size)}
        written = [byte for m in moves for byte in range(m.destination, m.destination + m.size)]
        assert len(set(written) - read) == len(written)
        if self.random.random() < self.failure_rate:
            raise OSError("the copy failed")
        for source, destination, size in moves:
            self.raw[destination : destination + size] = self.raw[source : source + size]

    def allocate(self, band, immovable=False, count=1):
        """The first of them, or None."""
        handles, size = self.allocator.allocate(band, count), self.sizes[band]
        assert len(handles) <= count
        for handle, offset in zip(handles, self.offsets(handles), strict=True):
            self.contents[handle] = self.raw[offset : offset + size] = self.random.randbytes(size)
            self.immovable[handle] = offset
        if not immovable:
            self.make_movable(*handles)
        return next(iter(handles), None)

    def fill(self, band, immovable=False):
        return list(iter(lambda: self.allocate(band, immovable), None))

    def make_immovable(self, *handles):
        self.allocator.make_immovable(handles)
        self.immovable.update(zip(handles, self.offsets(handles), strict=True))

    def make_movable(self, *handles):
        self.allocator.make_movable(handles)
        for handle in handles:
            self.immovable.pop(handle, None)

    def free(self, *handles):
        self.allocator.free(handles)
        for handle in handles:
            del self.contents[handle]
            self.immovable.pop(handle, None)

    def offsets(self, handles):
        return self.allocator.offsets(list(handles))

    def check(self):
        check_allocator(self.allocator)
        offsets = self.offsets(self.contents)
        for (handle, content), offset in zip(self.contents.items(), offsets, strict=True):
            assert self.raw[offset : offset + len(content)] == content
            assert offset % len(content) == 0
            assert self.immovable.get(handle, offset) == offset
        assert self.allocator.used_bytes == sum(map(len, self.contents.values()))


def test_the_ends_grow_inward_and_reuse_holes_first():
    pool = Pool([4, 10], 100)
    up, down = ([pool.allocate(band) for _ in range(3)] for band in (0, 1))
    assert (pool.offsets(up), pool.offsets(down)) == ([12, 16, 20], [90, 80, 70])
    pool.free(up[1])
    pool.free(down[1])
    assert pool.offsets([pool.allocate(0), pool.allocate(1)]) == [16, 80]
    assert pool.allocator.moved_bytes == 0


def test_a_run_is_of_neighbours_and_stops_at_a_live_page():
    pool = Pool([4, 10], 200)
    up, down = (pool.allocator.allocate(band, 4) for band in (0, 1))
    assert (pool.offsets(up), pool.offsets(down)) == ([12, 16, 20, 24], [160, 170, 180, 190])
    pool.allocator.free([*up[:2], *down[2:]])
    again = [pool.offsets(pool.allocator.allocate(band, 3)) for band in (0, 1)]
    assert again == [[12, 16], [180, 190]]


def test_one_stale_or_repeated_handle_frees_nothing():
    allocator = Pool([4, 10], 200).allocator
    handles = allocator.allocate(0, 4)
    allocator.free(handles[2:3])
    allocator.allocate(0)  # which takes its place
    for some, cause in ((handles, "stale"), (handles[:1] * 2, "twice")):
        with pytest.raises(PoolError, match=cause):
            allocator.free(some)
    assert allocator.used_bytes == 16


@pytest.mark.parametrize("end", [0, 3])
def test_floats_shift_for_an_end_and_keep_their_order(end):
    pool = Pool([4, 4, 4, 4], 404)
    floats = [[pool.allocate(band) for _ in range(5)] for band in (1, 2)]
    grown = pool.fill(end)
    chain = [grown, *floats] if end == 0 else [*floats, grown]
    assert [at for band in chain for at in sorted(pool.offsets(band))] == list(range(4, 404, 4))
    pool.check()


def test_scattered_evictions_in_one_band_pay_for_a_page_of_another():
    pool = Pool([3, 100], 1000)
    small = pool.fill(0)
    assert pool.allocate(1) is None
    for handle in small[:245:7]:
        pool.free(handle)
    assert pool.allocator.moved_bytes == 0
    assert pool.offsets([pool.allocate(1)]) == [900]
    assert 0 < pool.allocator.moved_bytes <= 100 + 2 * 3
    pool.check()


@pytest.mark.parametrize("sizes", [[4, 20], [20, 4], [4, 8, 20]])
def test_a_pinned_page_at_the_edge_strands_no_space_behind_it(sizes):
    pool = Pool(sizes, 2000)
    *rest, edge = pool.fill(1)
    pool.make_immovable(edge)
    for handle in rest:
        pool.free(handle)
    pool.fill(0, immovable=True)
    assert pool.allocator.used_bytes >= 2000 - 2 * 20
    pool.check()


def test_no_room_can_be_made_only_if_pins_touch_every_page():
    pool = Pool([4, 20], 100)
    pins = pool.fill(0)[::5]
    for handle in pins:
        pool.make_immovable(handle)
    assert [pool.allocator.could_make_room(band) for band in (0, 1)] == [True, False]
    pool.make_movable(pins[2])
    assert pool.allocator.could_make_room(1)


def test_an_unknown_band_is_an_error():
    with pytest.raises(PoolError, match="no band 2"):
        Pool([4, 20], 100).allocator.allocate(2)


@pytest.mark.parametrize("seed", range(24))
def test_random_operations_never_overlap_change_or_leak_pages(seed):
    rng = random.Random(seed)
    sizes = rng.choices([5, 7, 8, 12, 31, 64, 150], k=2 + seed % 4)
    pool = Pool(sizes, 14 * max(sizes) + seed)
    pool.failure_rate = 0.1 * (seed % 3 == 0)
    for step in range(600):
        if step % 100 == 0:
            weights = [rng.random() ** 3 / size for size in sizes]
        action, live = rng.random(), list(pool.contents)
        if action < 0.7 or not live:
            (band,) = rng.choices(range(len(sizes)), weights)
            allocate_or_evict(pool, band, rng)
        elif action < 0.77:
            pool.make_immovable(*neighbours(live, rng))
        elif action < 0.95:
            pool.make_movable(*neighbours(list(pool.immovable) or live, rng))
        else:
            pool.free(*neighbours(live, rng))
        if step % 4 == 0:
            pool.check()
    assert pool.allocator.moved_bytes > 0
    for handle in list(pool.contents):
        pool.free(handle)
    assert len(pool.fill(0)) == len(pool.allocator.geometry.bands[0].pages)


def neighbours(handles, rng):
    return handles[rng.randrange(len(handles)) :][: rng.choice([1, 1, 5])]


def allocate_or_evict(pool, band, rng):
    try:
        while pool.allocate(band, rng.random() < 0.1, rng.choice([1, 1, 2, 9])) is None:
            if not pool.allocator.could_make_room(band):
                return
            movable = [each for each in pool.contents if each not in pool.immovable]
            assert movable, "room was promised, and everything has been evicted"
            pool.free(rng.choice(movable))
    except OSError:
        pool.check()
