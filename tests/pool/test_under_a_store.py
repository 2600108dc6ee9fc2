import random

import pytest

from kvcluster.store.leases import LeaseId
from kvcluster.store.records import Origin
from kvcluster.store.tiered_store import TieredStore
from tests.builders import Clock
from tests.pool.test_allocator import Pool
from tests.store.invariants import check_store


@pytest.mark.parametrize("seed", range(8))
def test_saves_and_loads_in_several_bands_keep_every_page_exact(seed):
    rng = random.Random(seed)
    sizes = rng.sample([8, 11, 12, 30, 170], 2 + seed % 4)
    pool = Pool(sizes, 12 * max(sizes))
    store, leases = TieredStore([pool.allocator], Clock()), {}

    def content(key):
        return random.Random(key).randbytes(sizes[key[0]])

    for number in range(400):
        prompt = random.Random(name := rng.randrange(40))
        bands = prompt.choices(range(len(sizes)), k=prompt.randint(1, 12))
        keys = [b"%c%d:%d" % (band, name, block) for block, band in enumerate(bands)]
        lease = LeaseId(b"engine", number)
        if rng.random() < 0.6:
            places = store.begin_save(lease, keys, Origin(b"namespace")).locations
            held = {at.offset: content(keys[position]) for position, at in places.items()}
            for offset, page in held.items():
                pool.raw[offset : offset + len(page)] = page
        else:
            found = zip(store.begin_read(lease, keys, ttl_s=1), keys, strict=True)
            held = {at.offset: content(key) for at, key in found if at}
        leases[lease] = held
        for held in leases.values():
            assert all(pool.raw[at : at + len(page)] == page for at, page in held.items())
        if len(leases) > 2:
            del leases[ending := rng.choice(list(leases))]
            if rng.random() < 0.9:
                store.commit(ending)
            store.release(ending)
        check_store(store)
    assert store.use()[0].num_evictions > 0
    assert pool.allocator.moved_bytes > 0


def test_what_a_fragmented_pool_cannot_place_goes_to_the_next_tier():
    pool, host = Pool([8, 64], 4 * 64), Pool([8, 64], 16 * 64)
    store, origin = TieredStore([pool.allocator, host.allocator], Clock()), Origin(b"namespace")
    small = [b"\0%d" % number for number in range(pool.allocator.free_bytes // 8)]
    store.begin_save(writing := LeaseId(b"engine", 0), small, origin)
    store.commit(writing), store.release(writing)
    store.begin_read(LeaseId(b"pin", 0), small[::8], ttl_s=1)  # one in the way of each large page
    reservation = store.begin_save(writing, [b"\0attention", b"\1state"], origin, stops=[2])
    assert [at.tier for at in reservation.locations.values()] == [0, 1]
    check_store(store)
