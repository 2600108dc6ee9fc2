"""Hybrid prompts whose lengths shift, served by one shared pool or by a fixed split of it."""

import itertools
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kvcluster.pool.allocator import Allocator, Handle
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.pool.specs import MambaSpec, MHASpec, Spec, StateShape
from kvcluster.store.leases import LeaseId
from kvcluster.store.records import Origin
from kvcluster.store.tiered_store import TieredStore

BLOCK_SIZE = 16
NUM_LEASES = 4
"""Requests in flight. Each holds its pages, whether it reads or writes them."""
ORIGIN = Origin(b"benchmark")

# Qwen3-Next's shapes: 384 KiB of attention a block, and a state of 74 MiB.
FULL = MHASpec(name="full", layers=12, heads=2, head_dim=256, v_head_dim=256, dtype="bfloat16")
STATE = MambaSpec(
    name="state",
    grows="down",
    layers=36,
    conv=(StateShape((8192, 4), "bfloat16"),),
    temporal=(StateShape((32, 128, 128), "float32"),),
)
WINDOW = replace(FULL, name="window", grows="float", layers=29)
TWO_BANDS: tuple[Spec, ...] = (FULL, STATE)
THREE_BANDS: tuple[Spec, ...] = (FULL, WINDOW, STATE)

_WINDOW_BLOCKS = 32
_STATE_INTERVAL_BLOCKS = 1024
_SHORT_BLOCKS, _LONG_BLOCKS = (8, 64), (1500, 3000)
_WORKING_SET_SHARE = 0.8


@dataclass(frozen=True)
class Prompt:
    num_blocks: int
    keys: list[list[bytes]]
    """For each band."""

    @classmethod
    def of(cls, specs: Sequence[Spec], number: int, num_blocks: int) -> "Prompt":
        blocks = {
            "full": range(num_blocks),
            "window": range(num_blocks)[-_WINDOW_BLOCKS:],
            "state": range(num_blocks - 1, -1, -_STATE_INTERVAL_BLOCKS),
        }
        keys = [
            [b"%c%d:%d" % (band, number, block) for block in blocks[spec.name]]
            for band, spec in enumerate(specs)
        ]
        return cls(num_blocks, keys)


def shifting_traffic(geometry: PoolGeometry, seed: int = 0) -> Iterator[Prompt]:
    """Short prompts, long ones, and short again. Each phase draws from a new set that fits."""
    rng, numbers = random.Random(seed), itertools.count()
    specs = [band.spec for band in geometry.bands]
    for lengths in (_SHORT_BLOCKS, _LONG_BLOCKS, _SHORT_BLOCKS):
        prompts: list[Prompt] = []
        num_bytes = 0
        while num_bytes < _WORKING_SET_SHARE * geometry.total_bytes:
            prompts.append(Prompt.of(specs, next(numbers), rng.randint(*lengths)))
            for keys, band in zip(prompts[-1].keys, geometry.bands, strict=True):
                num_bytes += len(keys) * band.page_bytes
        yield from rng.sample(prompts * 3, 3 * len(prompts))


@dataclass
class Outcome:
    lowest_utilisation: float = 1.0
    """The share of the buffer in live pages, whenever an allocation first found no room."""
    hit_rate: float = 0.0
    """The share of blocks in prompts that were wholly present."""
    moved_per_saved: float = 0.0
    """In bytes."""


class _WatchedAllocator(Allocator):
    def __init__(self, geometry: PoolGeometry, server: "Server") -> None:
        super().__init__(geometry)
        self.saved_bytes = 0
        self._server = server

    def allocate(self, band: int, count: int = 1) -> list[Handle]:
        handles = super().allocate(band, count)
        if not handles:
            self._server.note_no_room()
        self.saved_bytes += len(handles) * self.geometry.bands[band].page_bytes
        self._server.is_evicting = not handles
        return handles


class Server:
    """Real stores, without the bytes. `shares` splits the pool into one store for each band."""

    def __init__(self, geometry: PoolGeometry, shares: Sequence[float] | None = None) -> None:
        self.is_evicting = False
        self._geometry = geometry
        self._outcome = Outcome()
        parts = [geometry]
        if shares is not None:
            parts = [
                PoolGeometry.single_band(band.spec, int(share * geometry.total_bytes), BLOCK_SIZE)
                for band, share in zip(geometry.bands, shares, strict=True)
            ]
        self._allocators = [_WatchedAllocator(part, self) for part in parts]
        self._stores = [TieredStore([allocator], lambda: 0.0) for allocator in self._allocators]

    def serve(self, prompts: Sequence[Prompt]) -> Outcome:
        in_flight: deque[LeaseId] = deque()
        num_hit = 0
        for number, prompt in enumerate(prompts):
            lease = LeaseId(b"engine", number)
            if len(self._stores) == 1:
                chains = [list(itertools.chain(*prompt.keys))]
            else:  # a key's first byte is its band, and each store of a split has only band 0
                chains = [[b"\0" + key[1:] for key in keys] for keys in prompt.keys]
            is_hit = all(all(s.has(keys)) for s, keys in zip(self._stores, chains, strict=True))
            num_hit += is_hit * prompt.num_blocks
            for store, keys in zip(self._stores, chains, strict=True):
                self.is_evicting = False
                if is_hit:
                    store.begin_read(lease, keys, ttl_s=1)
                else:
                    store.begin_save(lease, keys, ORIGIN)
                    store.commit(lease)
                store.drain_events()
            in_flight.append(lease)
            if len(in_flight) == NUM_LEASES:
                oldest = in_flight.popleft()
                for store in self._stores:
                    store.release(oldest)
        moved = sum(each.moved_bytes for each in self._allocators)
        self._outcome.moved_per_saved = moved / sum(each.saved_bytes for each in self._allocators)
        self._outcome.hit_rate = num_hit / sum(prompt.num_blocks for prompt in prompts)
        return self._outcome

    def note_no_room(self) -> None:
        if not self.is_evicting:
            share = sum(each.used_bytes for each in self._allocators) / self._geometry.buffer_bytes
            self._outcome.lowest_utilisation = min(self._outcome.lowest_utilisation, share)
