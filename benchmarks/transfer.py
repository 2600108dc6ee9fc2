"""Whole `save` and `load` calls, from hashing to the last byte in an engine's paged tensors."""

import contextlib
import sys
import uuid
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Literal

import torch
import typer

import kvcluster
from benchmarks import peers, transfer_peers, transfer_resliced, transfer_tiers
from benchmarks.bare_links import bare_nccl, raw_tcp
from benchmarks.paged_engine import NEEDS_GPU, Engine, Prompt, contiguous_copy, has_gpu
from benchmarks.peers import LMCACHE, MOONCAKE
from benchmarks.race import Contender, Figure, Rounds, race, rested
from benchmarks.report import Report
from benchmarks.shapes import BLOCK_SIZE, LLAMA_8B, SMALL, Shape, model_of
from kvcluster import Cluster, Request
from kvcluster.cli.main import Json
from kvcluster.client.adapters import WorkerControls
from kvcluster.config.sizes import format_size, parse_size
from kvcluster.copy import host_copy
from kvcluster.errors import ConfigError

_SHAPES = {"": LLAMA_8B, "_64kib": SMALL}
"""By the suffix of their figures."""
_PEER_RATIOS = {
    "remote_vs_mooncake_2mib": ("remote", MOONCAKE, ""),
    "remote_vs_mooncake_64kib": ("remote", MOONCAKE, "_64kib"),
    "local_vs_lmcache": ("local", LMCACHE, ""),
    "local_vs_lmcache_64kib": ("local", LMCACHE, "_64kib"),
}
_CHUNK_BYTES = peers.LMCACHE_CHUNK_TOKENS // BLOCK_SIZE * LLAMA_8B.page_bytes


def run(size: str | None, device: str, rounds: int, with_peers: bool) -> Report:
    if device == "cuda" and not has_gpu():
        raise ConfigError(f"--device cuda {NEEDS_GPU}")
    on_gpu, page_bytes = has_gpu() and device != "cpu", LLAMA_8B.page_bytes
    num_bytes = parse_size(size or ("1GiB" if on_gpu else "256MiB")) // page_bytes * page_bytes
    if not num_bytes:
        raise ConfigError(f"--size must be at least one page, {format_size(page_bytes)}")
    copy, link, remote = ("copy", "nccl", "pull") if on_gpu else ("memcpy", "tcp", "remote")
    report = Report({"request_bytes": num_bytes, "rounds": rounds, "transport": link})
    if on_gpu:
        report.hardware["gpu"] = torch.cuda.get_device_name()
    else:
        report.settings["host_copy"] = "compiled" if host_copy.is_compiled() else "numpy"
    absent = _why_absent(num_bytes, with_peers and not on_gpu)
    present = [peer for peer, reason in absent.items() if not reason]
    figures = report.figures
    for suffix, shape in _SHAPES.items():
        for name, seconds in _measure(shape, num_bytes, on_gpu, present, rounds).items():
            figures[name + suffix] = Figure.of([num_bytes / each / 1e9 for each in seconds], "GB/s")
        for ours, other in (("save", copy), ("local", copy), ("same_node", copy), (remote, link)):
            report.ratios[f"{ours}_vs_{other}{suffix}"] = (
                figures[ours + suffix].median / figures[other + suffix].median
            )
        transfer_tiers.measure(report, shape, suffix, num_bytes, on_gpu, rounds)
    transfer_resliced.measure(report, num_bytes, on_gpu, rounds)
    transfer_tiers.measure_memory(report, SMALL, num_bytes, on_gpu)
    for name, (ours, peer, suffix) in _PEER_RATIOS.items():
        if reason := absent[peer]:
            report.not_measured[name] = reason
        else:
            modes = transfer_peers.MODES[peer]
            best = max(figures[f"{peer.name}_{mode}{suffix}"].median for mode in modes)
            report.ratios[name] = figures[ours + suffix].median / best
    return report


def _why_absent(num_bytes: int, are_wanted: bool) -> dict[peers.Environment, str | None]:
    absent = {peer: peer.why_unusable() for peer in (LMCACHE, MOONCAKE)}
    if num_bytes % _CHUNK_BYTES:
        absent[LMCACHE] = f"--size must be a multiple of its chunk, {format_size(_CHUNK_BYTES)}"
    return absent if are_wanted else dict.fromkeys(absent, "it takes --peers and --device cpu")


def _measure(
    shape: Shape, num_bytes: int, on_gpu: bool, present: Collection[peers.Environment], rounds: int
) -> dict[str, list[float]]:
    page_bytes = shape.page_bytes
    num_pages = num_bytes // page_bytes
    config = {
        "block_size": BLOCK_SIZE,
        # Room for two requests, so that most rounds pay for eviction as a warm cache does.
        "pool": {"size": 2 * num_bytes + 2 * page_bytes, "device": "cuda" if on_gpu else "cpu"},
        "placement": {"shards_per_node": 2},
        "transfer": {"max_nccl_links": 2},
        # A spill of the last round's pages would run while some other contender is timed.
        "cache": {"spill": False, "pull": "always"},
    }
    print(f"measuring {format_size(page_bytes)} pages on two Ray nodes", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        logs = stack.enter_context(peers.log_folder())
        cluster = stack.enter_context(kvcluster.local(model_of(shape), nodes=2, config=config))
        source, local, near, far = (
            Engine(cluster.attach(f"engine-{number}", node=node, shard=shard), num_pages, number)
            for number, (node, shard) in enumerate([(0, 0), (0, 0), (0, 1), (1, 0)])
        )
        prompt = Prompt(source, num_pages, num_bytes)
        contenders = {
            "copy" if on_gpu else "memcpy": contiguous_copy(source, local, num_bytes),
            "connector_save": _saving_as_the_connector(cluster, source, prompt),
            "save": prompt.saving(),
            "local": prompt.loading(local, None),
        }
        if on_gpu:
            prompt.await_nccl(far)
            gpus = (source.cache.get_device(), far.cache.get_device())
            contenders["nccl"] = stack.enter_context(bare_nccl(num_bytes, *gpus))
            contenders["pull"] = prompt.loading(far, "nccl")
        else:
            threads = host_copy.num_threads_for(num_bytes)
            contenders["memcpy_threaded"] = contiguous_copy(source, local, num_bytes, threads)
            contenders["tcp"] = stack.enter_context(raw_tcp(num_bytes))
            contenders["remote"] = prompt.loading(far, "tcp")

        def prepare_same_node() -> None:
            prompt.save_anew()  # or the other node, which now has the prompt, might serve it
            near.clear()

        contenders["same_node"] = replace(prompt.loading(near, "mapped"), prepare=prepare_same_node)
        if MOONCAKE in present:
            contenders |= transfer_peers.mooncake(stack, shape, num_pages, logs)
        if LMCACHE in present:
            contenders |= transfer_peers.lmcache(stack, shape, num_pages, logs)
        return race({name: rested(each) for name, each in contenders.items()}, rounds)


def _saving_as_the_connector(cluster: Cluster, source: Engine, prompt: Prompt) -> Contender:
    """Like vLLM's connector, it does not wait for the index to list the pages."""
    worker, saved = cluster.attach("connector", node=0, shard=0), list[int]()
    WorkerControls(worker).publish_in_background()

    def save() -> None:
        saved.append(worker.save(Request(prompt.tokens, salt=uuid.uuid4().hex), source.kv))

    return Contender(save, saved.clear, lambda: saved == [len(prompt.tokens) - 1])


def command(
    size: Annotated[
        str | None, typer.Option(help="Bytes in a request. Default: 256MiB, or 1GiB on a GPU.")
    ] = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    with_peers: Annotated[
        bool, typer.Option("--peers/--no-peers", help="Run those that are installed.")
    ] = True,
    rounds: Rounds = 7,
    as_json: Json = False,
) -> None:
    """Saves and loads on two local Ray nodes, beside Mooncake, LMCache and the bare hardware."""
    if with_peers:
        peers.go_offline(LMCACHE, MOONCAKE)
    run(size, device, rounds, with_peers).show(as_json)
