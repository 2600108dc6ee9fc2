"""How long a load waits while a very large shard fills, takes pins and is invalidated."""

import contextlib
import random
import threading
import time
from collections.abc import Iterator
from typing import Annotated

import typer

import kvcluster
from benchmarks import peers
from benchmarks.bookkeeping import SHAPE, lone_shard
from benchmarks.race import BenchmarkError, Figure
from benchmarks.redis_servers import private_redis
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, model_of
from kvcluster import Request, Worker
from kvcluster.cli.main import Json
from kvcluster.keys.ranks import SLICE_TAG_BYTES, RankHasher
from kvcluster.keys.runs import block_ids
from kvcluster.shard.collector import Collector, collect
from kvcluster.shard.shard import Shard
from kvcluster.store.disk.records import ALIGNMENT, CHECKSUM_BYTES, Record
from kvcluster.store.invalidation import Selector
from kvcluster.store.records import Origin

_PROMPT_BLOCKS = 512
_LOAD_BLOCKS = 32
_RECORD_PAGES = 64
_PINS = 200
_PAUSE_S = 0.005
_IDLE_S = 5.0
_LIMIT_MS = 50


def run(num_pages: int, on_disk: bool) -> Report:
    num_prompts = num_pages // _PROMPT_BLOCKS
    report = Report({"pages": num_prompts * _PROMPT_BLOCKS, "on_disk": on_disk})
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(private_redis(stack.enter_context(peers.log_folder())))
        pool_pages = 2 * _LOAD_BLOCKS + (0 if on_disk else num_pages)
        name, shard = stack.enter_context(lone_shard(url, pool_pages, {}))
        cluster = stack.enter_context(kvcluster.connect(name, redis_url=url))
        reader = cluster.attach("reader", node=0, model=model_of(SHAPE))
        writer = cluster.attach("writer", node=0, model=model_of(SHAPE, weights="old"))
        stack.callback(Collector(shard.contents).close)

        with _loading(reader, report, "load_while_idle"):
            time.sleep(1)
        if on_disk:
            with _loading(reader, report, "load_while_filling"):
                _list_on_disk(shard, num_prompts * _PROMPT_BLOCKS)
        else:
            with _loading(reader, report, "load_while_filling"):
                _save(writer, num_prompts)
            _pin(shard, report, min(_PINS, num_prompts // 2))
        with _loading(reader, report, "load_while_invalidating"):
            start = time.perf_counter()
            count = sum(shard.invalidate(Selector(weights="old"), b"", each) for each in (600, 0))
            report.figures["invalidate"] = Figure.of([time.perf_counter() - start], "s")
        if count != num_prompts * _PROMPT_BLOCKS:
            raise BenchmarkError(f"the invalidation counted {count} pages")
        if not on_disk and cluster.lookup(_prompt(num_prompts - 1), worker="writer").tokens:
            raise BenchmarkError("the index still lists invalidated pages")
    report.ratios["limit_vs_stall"] = _LIMIT_MS / report.figures["load_while_invalidating"].high
    return report


def _prompt(number: int) -> Request:
    return Request([0] * (_PROMPT_BLOCKS * BLOCK_SIZE), salt=str(number))


def _save(worker: Worker, num_prompts: int) -> None:
    kv = worker.empty_kv(_PROMPT_BLOCKS * BLOCK_SIZE)
    for number in range(num_prompts):
        if worker.save(_prompt(number), kv) != _PROMPT_BLOCKS * BLOCK_SIZE:
            raise BenchmarkError(f"a save failed: {worker.stats()}")


def _list_on_disk(shard: Shard, num_pages: int) -> None:
    """Enters pages in the disk's books as a scan does. There is no slab: nothing reads them."""
    hasher, checksums = RankHasher(bytes(SLICE_TAG_BYTES)), bytes(CHECKSUM_BYTES * _RECORD_PAGES)
    for start in range(0, num_pages, _PROMPT_BLOCKS):
        origin = Origin(b"", "old", salt=random.randbytes(16))
        keys = hasher.keys(block_ids([random.randbytes(32) for _ in range(_PROMPT_BLOCKS)]))
        with shard.contents as store:
            for at in range(0, _PROMPT_BLOCKS, _RECORD_PAGES):
                place = (start + at) * ALIGNMENT, ALIGNMENT, _RECORD_PAGES
                joined = b"".join(keys[at : at + _RECORD_PAGES])
                store.disk.restore(Record(*place, joined, origin, checksums))
        shard.publisher.sync(wait=True)


def _pin(shard: Shard, report: Report, count: int) -> None:
    report.figures["idle_cpu_without_pins"] = _idle_cpu()
    with shard.contents as store:
        slices = store.key_slices(0)
        keys = [key for _ in range(2 * count + 1) for key in next(slices)][_LOAD_BLOCKS:]
    samples = []
    for number in range(count):
        prompt, start = keys[number * _PROMPT_BLOCKS :][:_PROMPT_BLOCKS], time.perf_counter()
        with shard.contents:
            pinned = shard.contents.pins.set(b"%d" % number, prompt, 3600)
        samples.append((time.perf_counter() - start) * 1e3)
        if pinned != [True] * _PROMPT_BLOCKS:
            raise BenchmarkError("a pin did not fit")
    tenth = max(count // 10, 1)
    report.figures["first_pins"] = Figure.of(samples[:tenth], "ms")
    report.figures["last_pins"] = Figure.of(samples[-tenth:], "ms")
    report.figures["idle_cpu_with_pins"] = _idle_cpu()
    samples = []
    for _ in range(20):
        start = time.perf_counter()
        shard.describe()
        samples.append((time.perf_counter() - start) * 1e3)
    report.figures["statistics"] = Figure.of(samples, "ms")


def _idle_cpu() -> Figure:
    collect()  # of what came before
    start = time.process_time()
    time.sleep(_IDLE_S)
    return Figure.of([(time.process_time() - start) / _IDLE_S * 100], "% of a core")


@contextlib.contextmanager
def _loading(worker: Worker, report: Report, name: str) -> Iterator[None]:
    """Times one small load after another, on a thread, for as long as the block runs."""
    num_tokens = _LOAD_BLOCKS * BLOCK_SIZE
    request, kv = Request([1] * (num_tokens + 1)), worker.empty_kv(num_tokens)
    worker.save(request, kv)
    samples, lengths, ended = list[float](), {worker.load(request, kv)}, threading.Event()

    def load() -> None:
        while True:
            # From when it is due, since a stall of the whole process may fall into the pause.
            due_at = time.perf_counter() + _PAUSE_S
            is_last = ended.is_set()
            time.sleep(_PAUSE_S)
            lengths.add(worker.load(request, kv))
            samples.append((time.perf_counter() - due_at) * 1e3)
            if is_last:
                return

    (thread := threading.Thread(target=load)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    if lengths != {num_tokens}:
        raise BenchmarkError(f"a load missed: {worker.stats()}")
    report.figures[name] = Figure.of(samples, "ms")


def command(
    pages: Annotated[int, typer.Option(min=2048, help="To invalidate.")] = 2_000_000,
    on_disk: Annotated[bool, typer.Option("--on-disk", help="And not in the pool.")] = False,
    as_json: Json = False,
) -> None:
    """The longest load while a large shard is invalidated, against the limit of 50 ms."""
    run(pages, on_disk).show(as_json)
