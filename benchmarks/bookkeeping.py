"""The Python memory that a real shard keeps for each page, once its pool has turned over."""

import contextlib
import gc
import time
import tracemalloc
import uuid
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NoReturn

import typer

import kvcluster
from benchmarks import peers
from benchmarks.race import BenchmarkError, Figure
from benchmarks.redis_servers import private_redis
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, Shape, model_of
from kvcluster import Request, Worker
from kvcluster.cli.main import Json
from kvcluster.config.files import load_config
from kvcluster.deploy.resolving import resolve_geometry
from kvcluster.protocol.records import Placement
from kvcluster.shard.shard import Shard

SHAPE = Shape(layers=1, kv_heads=1, head_dim=8)
_PROMPT_BLOCKS = {"long_prompts": 512, "short_prompts": 32}
_TURNOVERS = 3
_LIMIT_BYTES = 500


def run(num_pages: int) -> Report:
    report = Report({"pages": num_pages, "turnovers": _TURNOVERS, **_PROMPT_BLOCKS})
    with peers.log_folder() as logs, private_redis(logs) as url:
        for name, num_blocks in _PROMPT_BLOCKS.items():
            samples = bytes_per_page(url, num_pages, num_blocks)
            report.figures[name] = Figure.of(samples, "bytes a page")
    most = max(figure.high for figure in report.figures.values())
    report.ratios["limit_vs_bookkeeping"] = _LIMIT_BYTES / most
    return report


@contextlib.contextmanager
def lone_shard(
    url: str,
    num_pages: int,
    timeouts: dict[str, float],
    before_layout: Callable[[], None] = lambda: None,
) -> Iterator[tuple[str, Shard]]:
    """Yields a deployment's name, and its one shard, which runs in this process."""
    config = load_config(
        {
            "name": uuid.uuid4().hex,
            "redis_url": url,
            "pool": {"size": (num_pages + 1) * SHAPE.page_bytes, "device": "cpu"},
            "timeouts": timeouts,
        }
    )
    geometry: Any = resolve_geometry(config, model_of(SHAPE))
    placement = Placement(node=0, node_id="0" * 8, slot=0, gpu=None)
    with contextlib.closing(Shard(config, placement, "127.0.0.1", "", _no_peer)) as shard:
        before_layout()
        shard.adopt(geometry)
        while shard.publisher.failure:
            time.sleep(0.05)
        yield config.name, shard


def bytes_per_page(url: str, num_pages: int, num_blocks: int) -> list[float]:
    """After each turnover. The shard has the default policy."""
    model = model_of(SHAPE)
    with contextlib.ExitStack() as stack:
        timeouts = {"index_s": 10.0, "call_s": 20.0}  # tracing makes everything slow
        name, shard = stack.enter_context(lone_shard(url, num_pages, timeouts, tracemalloc.start))
        stack.callback(tracemalloc.stop)
        fixed = -_traced_bytes()
        cluster = stack.enter_context(kvcluster.connect(name, redis_url=url))
        worker = cluster.attach("engine", node=0, model=model)
        _save_new_prompts(worker, 1, 1)
        fixed += _traced_bytes()  # of the engine's side, and of connections
        samples = []
        for _ in range(_TURNOVERS):
            _save_new_prompts(worker, -(-num_pages // num_blocks), num_blocks)
            with shard.contents as store:
                num_stored = store.use()[0].num_pages
            samples.append((_traced_bytes() - fixed) / num_stored)
        return samples


def _save_new_prompts(worker: Worker, count: int, num_blocks: int) -> None:
    tokens = [0] * (num_blocks * BLOCK_SIZE)
    kv = worker.empty_kv(len(tokens))
    for _ in range(count):
        if worker.save(Request(tokens, salt=uuid.uuid4().hex), kv) != len(tokens):
            raise BenchmarkError(f"a save failed: {worker.stats()}")


def _traced_bytes() -> int:
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def _no_peer(*_: object) -> NoReturn:
    raise BenchmarkError("there is only one shard")


def command(
    pages: Annotated[int, typer.Option(min=2048, help="In the pool.")] = 32_768,
    as_json: Json = False,
) -> None:
    """A shard's bookkeeping for each page, against the limit of 500 bytes."""
    run(pages).show(as_json)
