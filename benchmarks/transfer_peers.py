"""Mooncake's remote read and LMCache's local load, each in every mode that might be its fastest."""

from contextlib import ExitStack
from pathlib import Path

from benchmarks import peers
from benchmarks.peers import LMCACHE, MOONCAKE
from benchmarks.race import Contender
from benchmarks.shapes import Shape

_MOONCAKE_PAGES_PER_CALL = 2048  # the fastest that works: with 4,096 its transfers fail
_MOONCAKE_MODES = {"default": {}, "sliced": {"MC_TCP_SLICE_SIZE": str(2 << 20)}}
MODES = {MOONCAKE: tuple(_MOONCAKE_MODES), LMCACHE: peers.LMCACHE_MODES}


def mooncake(stack: ExitStack, shape: Shape, num_pages: int, logs: Path) -> dict[str, Contender]:
    contenders, page_bytes = {}, shape.page_bytes
    for mode, variables in _MOONCAKE_MODES.items():
        port = stack.enter_context(peers.mooncake_master(logs)).wait().port
        holder, reader = (
            stack.enter_context(
                MOONCAKE.host(
                    f"benchmarks.mooncake_clients.{role}",
                    (port, *arguments),
                    logs / f"mooncake-{mode}-{role}.log",
                    **variables,
                )
            )
            for role, arguments in (
                ("Holder", [2 * num_pages * page_bytes + (64 << 20)]),
                ("Reader", [num_pages, page_bytes]),
            )
        )
        holder.call("put", num_pages, page_bytes)
        contenders[f"mooncake_{mode}"] = reader.contender("read", _MOONCAKE_PAGES_PER_CALL)
    return contenders


def lmcache(stack: ExitStack, shape: Shape, num_pages: int, logs: Path) -> dict[str, Contender]:
    store_bytes = 2 * num_pages * shape.page_bytes
    servers = {
        mode: stack.enter_context(peers.lmcache_server(store_bytes, mode, logs))
        for mode in peers.LMCACHE_MODES
    }
    clients = {
        f"lmcache_{mode}": stack.enter_context(
            LMCACHE.host(
                "benchmarks.lmcache_client.Client",
                (server.wait().port, mode, tuple(shape), num_pages),
                logs / f"lmcache-{mode}-client.log",
            )
        )
        for mode, server in servers.items()
    }
    for client in clients.values():
        client.call("prepare")  # which returns once it has started
    return {name: client.contender("load") for name, client in clients.items()}
