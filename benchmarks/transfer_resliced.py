"""The part of `transfer` in which an engine loads what another tensor-parallel size saved."""

import sys
import uuid

import torch

import kvcluster
from benchmarks.paged_engine import Engine, wait
from benchmarks.race import Contender, Figure, race, rested
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, LLAMA_8B, model_of
from kvcluster import Rank, Request

_HEADS = 3  # the axis in one layer of a cache


def measure(report: Report, num_bytes: int, on_gpu: bool, rounds: int) -> None:
    """All pages are in the pool of the shard that every rank is attached to."""
    num_pages = num_bytes // LLAMA_8B.page_bytes
    size, device = 2 * num_bytes + 4 * LLAMA_8B.page_bytes, "cuda" if on_gpu else "cpu"
    config = {"block_size": BLOCK_SIZE, "pool": {"size": size, "device": device}}
    print("measuring loads across tensor-parallel sizes", file=sys.stderr)
    with kvcluster.local(model_of(LLAMA_8B), config=config) as cluster:

        def engines(name: str, tp: int) -> list[Engine]:
            ranks = (cluster.attach(name, shard=0, rank=each) for each in Rank(tp=tp).all_ranks())
            return [Engine(worker, num_pages, seed=0) for worker in ranks]

        sources = {tp: engines(f"source-{tp}", tp) for tp in (1, 2)}
        requests = {tp: _saved_by(ranks, num_pages) for tp, ranks in sources.items()}
        contenders = {}
        for tp in sources:
            reader = engines(f"reader-{tp}", tp)[-1]
            for saved_at, ranks in sources.items():
                name = f"tp{tp}_from_tp{saved_at}"
                contenders[name] = rested(_loading(reader, requests[saved_at], ranks))
        for name, seconds in race(contenders, rounds).items():
            loaded = num_bytes / (1 if name.startswith("tp1") else 2)
            report.figures[name] = Figure.of([loaded / each / 1e9 for each in seconds], "GB/s")
    speed = {name: report.figures[name].median for name in contenders}
    report.ratios["resliced_vs_plain"] = min(
        speed["tp1_from_tp2"] / speed["tp1_from_tp1"], speed["tp2_from_tp1"] / speed["tp2_from_tp2"]
    )


def _saved_by(ranks: list[Engine], num_pages: int) -> Request:
    request = Request([0] * (num_pages * BLOCK_SIZE + 1), salt=uuid.uuid4().hex)
    for rank in ranks:
        wait(rank.cache.view(torch.int64).random_())
        rank.worker.save(request, rank.kv)
    return request


def _loading(reader: Engine, request: Request, savers: list[Engine]) -> Contender:
    """The reader is its engine's last rank, and has the same block ids as the savers."""

    def is_correct() -> bool:
        for layer, ours in enumerate(reader.cache.view(torch.int64)):
            shares = [each.cache.view(torch.int64)[layer][:, reader.ids] for each in savers]
            whole, loaded = torch.cat(shares, _HEADS), ours[:, reader.ids]
            if not torch.equal(loaded, whole[:, :, :, -loaded.shape[_HEADS] :]):
                return False
        return True

    return Contender(lambda: reader.worker.load(request, reader.kv), reader.clear, is_correct)
