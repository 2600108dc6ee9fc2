"""Times saves, loads and pulls on each shard of a running deployment, and checks their bytes."""

import contextlib
import json
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING, Any

import xxhash
from rich.console import Console
from rich.table import Table

from kvcluster.client.adapters import ClusterControls
from kvcluster.config.schema import Config
from kvcluster.config.sizes import format_size
from kvcluster.deploy import on_nodes, on_ray
from kvcluster.deploy.entry import connect
from kvcluster.errors import ConfigError, DeploymentError, KVClusterError, TransferError
from kvcluster.keys.parallel import Rank
from kvcluster.keys.request import Request
from kvcluster.protocol.records import Placement

if TYPE_CHECKING:
    from kvcluster.client.worker import Worker
    from kvcluster.copy.paged import Layers

_STEP_S = 600.0
_SPEEDS = ("save_bytes_per_s", "load_bytes_per_s", "pull_bytes_per_s")


@dataclass(frozen=True)
class _Plan:
    config: Config
    weights: str
    """New for each run, so that no engine can hit its made-up pages."""
    tokens: int
    rounds: int

    def requests(self, owner: Placement) -> list[Request]:
        ids = [0] * (self.tokens + 1)  # the last token is never loaded
        return [Request(ids, salt=f"{owner.name}/{number}") for number in range(self.rounds)]


@dataclass
class _Timed:
    seconds: list[float] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)
    num_bytes: int = 0
    """Of one prompt."""
    pulled: Counter[str] = field(default_factory=Counter)

    @property
    def speed(self) -> float:
        return self.num_bytes / median(self.seconds)


def run(config: Config, tokens: int, rounds: int, as_json: bool) -> None:
    if config.model is None:
        raise ConfigError("the benchmark needs a config with a model, to know what pages to make")
    if tokens % config.block_size:
        raise ConfigError(f"--tokens must be a multiple of block_size, {config.block_size}")
    plan = _Plan(config, f"benchmark-{secrets.token_hex(16)}", tokens, rounds)
    with on_ray.joined_ray(), connect(config.name, redis_url=config.redis_url) as cluster:
        places = [s.placement for s in ClusterControls(cluster).live_shards() if not s.draining]
        if not places:
            raise DeploymentError(f"every shard of {config.name!r} is draining")
        try:
            rows = [_measure(plan, place, _peer(place, places)) for place in places]
        finally:
            with contextlib.suppress(KVClusterError):  # then its pages are evicted in time
                cluster.invalidate(weights=plan.weights)
    if as_json:
        print(json.dumps({"tokens": tokens, "rounds": rounds, "shards": rows}))
        return
    table = Table("Shard", "Prompt", "Save", "Load", "Pull", "Pulled by", "Over", box=None)
    for row in rows:
        speeds = (f"{format_size(row[name])}/s" if row[name] else "-" for name in _SPEEDS)
        link = (row[name] or "-" for name in ("pulled_by", "transport"))
        table.add_row(row["name"], format_size(row["prompt_bytes"]), *speeds, *link)
    Console(markup=False, highlight=False, width=120).print(table)


def _peer(place: Placement, places: list[Placement]) -> Placement | None:
    """One on the next node, or else another on the same."""
    others = (each for each in places if each != place)
    return min(others, key=lambda p: (p.node == place.node, p.node < place.node), default=None)


def _measure(plan: _Plan, owner: Placement, peer: Placement | None) -> dict[str, Any]:
    def on(place: Placement, function: Any, *arguments: object) -> Any:
        node = on_nodes.node_with(place.node_id)
        return on_nodes.start_on(node, function, plan, place, *arguments, timeout_s=_STEP_S)()

    peer = None if plan.config.cache.pull == "never" else peer
    saved, loaded = on(owner, _save_and_load)
    pulled = on(peer, _load, owner) if peer else None
    if any(each and each.digests != saved.digests for each in (loaded, pulled)):
        raise TransferError(f"what was loaded of {owner.name}'s pages is not what was saved")
    speeds = (saved.speed, loaded.speed, pulled.speed if pulled else None)
    return {
        "name": owner.name,
        "prompt_bytes": saved.num_bytes,
        **dict(zip(_SPEEDS, speeds, strict=True)),
        "pulled_by": peer.name if peer else None,
        "transport": "+".join(sorted(pulled.pulled)) or None if pulled else None,
    }


@contextlib.contextmanager
def _ranks(plan: _Plan, place: Placement) -> Iterator[list["Worker"]]:
    """A hit needs the pages of every rank, so all of them attach to the one shard."""
    config, stages = plan.config, plan.config.stage_layers
    first = Rank(tp=config.tensor_parallel, pp=len(stages) if stages else 1, stage_layers=stages)
    name = f"{plan.weights[:18]}-{place.name}"
    with connect(config.name, redis_url=config.redis_url) as cluster:
        yield [
            cluster.attach(name, node=place.node, shard=place.slot, weights=plan.weights, rank=rank)
            for rank in first.all_ranks()
        ]


def _save_and_load(plan: _Plan, place: Placement) -> tuple[_Timed, _Timed]:
    import torch

    saved = _Timed()
    with _ranks(plan, place) as ranks:
        for number, request in enumerate(plan.requests(place)):
            kvs = [rank.empty_kv(plan.tokens) for rank in ranks]
            for kv in kvs:
                torch.manual_seed(number)  # ranks that hold the same slice must agree
                for tensor in _raw(kv):
                    tensor.random_(256)
            began_at = time.perf_counter()
            for rank, kv in zip(ranks, kvs, strict=True):
                rank.save(request, kv, tokens=plan.tokens)
            saved.seconds.append(time.perf_counter() - began_at)
            saved.digests.append(_digest(ranks, kvs))
        loaded = _timed_loads(plan, place, ranks)
    saved.num_bytes = loaded.num_bytes
    return saved, loaded


def _load(plan: _Plan, place: Placement, owner: Placement) -> _Timed:
    with _ranks(plan, place) as ranks:
        return _timed_loads(plan, owner, ranks)


def _timed_loads(plan: _Plan, owner: Placement, ranks: list["Worker"]) -> _Timed:
    timed = _Timed()
    for request in plan.requests(owner):
        kvs, hits = [rank.empty_kv(plan.tokens) for rank in ranks], []
        began_at = time.perf_counter()
        for rank, kv in zip(ranks, kvs, strict=True):
            # An agreed length is pulled, however slow the link.
            with rank.hold(request, max_tokens=plan.tokens) as hit:
                if (tokens := hit.read(kv)) < plan.tokens:
                    raise TransferError(
                        f"{rank.shard} loaded {tokens} of the {plan.tokens} tokens saved on "
                        f"{owner.name}; lower --tokens or --rounds if they do not fit its pool, "
                        "or else run `kvcluster doctor`"
                    )
                timed.pulled.update(hit.pulled_bytes)
                hits.append(hit)
        timed.seconds.append(time.perf_counter() - began_at)
        timed.num_bytes = sum(len(tensor) for hit in hits for tensor in _raw(hit.empty_kv()))
        timed.digests.append(_digest(ranks, kvs))
    return timed


def _raw(kv: "Layers") -> list[Any]:
    import torch

    return [tensor.view(torch.uint8).view(-1) for layer in kv for tensor in layer if tensor.numel()]


def _digest(ranks: list["Worker"], kvs: list["Layers"]) -> int:
    """Of a window, a load brings only the end. So with windows, it takes every tensor's end."""
    digest = xxhash.xxh3_64()
    has_windows = any(group.kind == "window" for group in ranks[0].model.groups)
    for kv in kvs:
        for tensor in _raw([[t[-1:] for t in layer] for layer in kv] if has_windows else kv):
            digest.update(tensor.cpu().numpy())
    return digest.intdigest()
