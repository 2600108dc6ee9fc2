"""The shared pool beside fixed splits of the same memory, and what a page costs as it grows."""

import itertools
from typing import Annotated

import typer

from benchmarks.pool_layouts import EIGHT_MODELS, TWO_MODELS, Shard
from benchmarks.pool_traffic import (
    BLOCK_SIZE,
    NUM_LEASES,
    ORIGIN,
    THREE_BANDS,
    TWO_BANDS,
    Prompt,
    Server,
    shifting_traffic,
)
from benchmarks.race import Contender, Figure, Rounds, race
from benchmarks.report import Report
from kvcluster.cli.main import Json
from kvcluster.config.sizes import parse_size
from kvcluster.pool.allocator import Allocator
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.store.leases import LeaseId
from kvcluster.store.tiered_store import TieredStore

_ATTENTION_SHARES = [n / 10 for n in range(1, 10)]
_PROMPT_BLOCKS = (40, 900, 200, 500)
_PROMPTS_PER_ROUND = 12


def run(size: str, max_pages: int, rounds: int) -> Report:
    report = Report({"pool": size, "block_size": BLOCK_SIZE, "requests_in_flight": NUM_LEASES})
    _measure_utilisation(report, parse_size(size))
    _measure_layouts(report, parse_size(size))
    _measure_cost(report, [max_pages // 100, max_pages // 10, max_pages], rounds)
    return report


def _measure_utilisation(report: Report, total_bytes: int) -> None:
    two, three = (
        PoolGeometry.of(specs, total_bytes, BLOCK_SIZE) for specs in (TWO_BANDS, THREE_BANDS)
    )
    traffic = list(shifting_traffic(two))
    shared = Server(two).serve(traffic)
    with_float = Server(three).serve(list(shifting_traffic(three)))
    splits = {share: Server(two, (share, 1 - share)).serve(traffic) for share in _ATTENTION_SHARES}
    # A split can be full of pages that nobody wants any more, so hits get their own best split.
    fullest = max(splits, key=lambda share: splits[share].lowest_utilisation)
    most_hits = max(splits, key=lambda share: splits[share].hit_rate)
    report.settings |= {
        "attention_share_of_fullest_split": fullest,
        "attention_share_of_split_with_most_hits": most_hits,
    }
    report.ratios |= {
        "pool_utilisation": shared.lowest_utilisation,
        "pool_utilisation_with_float": with_float.lowest_utilisation,
        "best_fixed_split_utilisation": splits[fullest].lowest_utilisation,
        "hit_rate_vs_best_fixed_split": shared.hit_rate / splits[most_hits].hit_rate,
    }
    for name, value, unit in (
        ("hit_rate", shared.hit_rate, "of blocks"),
        ("hit_rate_best_fixed_split", splits[most_hits].hit_rate, "of blocks"),
        ("bytes_moved", shared.moved_per_saved, "per byte saved"),
        ("bytes_moved_with_float", with_float.moved_per_saved, "per byte saved"),
    ):
        report.figures[name] = Figure.of([value], unit)


def _measure_layouts(report: Report, pool_bytes: int) -> None:
    """The utilisation is that of the emptier of the pool and the host tier."""
    cases = {
        "one_layout": TWO_MODELS[:1],
        "many_layouts": TWO_MODELS,
        "eight_layouts": EIGHT_MODELS,
    }
    for name, models in cases.items():
        (shard := Shard(pool_bytes)).serve_in_turn(models)
        report.ratios[f"pool_utilisation_{name}"] = min(t.lowest_utilisation for t in shard.tiers)
        moved = sum(tier.moved_bytes for tier in shard.tiers) / shard.saved_bytes
        report.figures[f"bytes_moved_{name}"] = Figure.of([moved], "per byte saved")


def _measure_cost(report: Report, page_counts: list[int], rounds: int) -> None:
    pools = {f"save_and_evict_at_{count}_pages": _FullPool(count) for count in page_counts}
    contenders = {
        name: Contender(pool.save, pool.prepare, pool.has_saved_and_evicted)
        for name, pool in pools.items()
    }
    medians = []
    for name, seconds in race(contenders, rounds).items():
        num_pages = sum(map(len, pools[name].chains))
        report.figures[name] = Figure.of([1e6 * each / num_pages for each in seconds], "us a page")
        medians.append(report.figures[name].median)
    report.ratios["page_cost_smallest_vs_largest_pool"] = medians[0] / medians[-1]


class _FullPool:
    """A three-band store of about `num_pages`, in which every save must evict."""

    def __init__(self, num_pages: int) -> None:
        self._numbers = itertools.count()
        self._evictions_before = 0
        self.chains = self._new_chains()
        page_bytes = [spec.page_size(BLOCK_SIZE) * spec.entry_bytes for spec in THREE_BANDS]
        sizes = [page_bytes[key[0]] for chain in self.chains for key in chain]
        geometry = PoolGeometry.of(THREE_BANDS, num_pages * sum(sizes) // len(sizes), BLOCK_SIZE)
        self._store = TieredStore([Allocator(geometry)], lambda: 0.0)
        while not self._store.use()[0].num_evictions:
            self.prepare()
            self.save()

    def prepare(self) -> None:
        self._store.drain_events()
        self._evictions_before = self._store.use()[0].num_evictions
        self.chains = self._new_chains()

    def save(self) -> None:
        lease = LeaseId(b"engine", 0)
        for chain in self.chains:
            self._store.begin_save(lease, chain, ORIGIN)
            self._store.commit(lease)
            self._store.release(lease)

    def has_saved_and_evicted(self) -> bool:
        has_evicted = self._store.use()[0].num_evictions > self._evictions_before
        return has_evicted and all(self._store.has(self.chains[-1]))

    def _new_chains(self) -> list[list[bytes]]:
        lengths = itertools.islice(itertools.cycle(_PROMPT_BLOCKS), _PROMPTS_PER_ROUND)
        prompts = (Prompt.of(THREE_BANDS, next(self._numbers), length) for length in lengths)
        return [list(itertools.chain(*prompt.keys)) for prompt in prompts]


def command(
    size: Annotated[str, typer.Option(help="The pool's size. No such memory is taken.")] = "8GiB",
    max_pages: Annotated[
        int, typer.Option(min=200_000, help="In the largest timed pool.")
    ] = 1_000_000,
    rounds: Rounds = 7,
    as_json: Json = False,
) -> None:
    """How full the pool stays as traffic shifts, beside fixed splits; and the cost of a page."""
    run(size, max_pages, rounds).show(as_json)
