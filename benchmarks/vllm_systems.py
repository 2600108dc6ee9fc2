"""One vLLM server for each connector, with whatever that connector needs beside it."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

import kvcluster
from benchmarks import peers, vllm_hooks
from benchmarks.peers import LMCACHE, MOONCAKE, VLLM, Environment
from benchmarks.vllm_server import Server
from kvcluster.config.schema import REDIS_URL_VARIABLE

BLOCK_SIZE = 32  # the smallest that vLLM's CPU kernels take
_RAY_DAEMON = re.compile(r"-packages/ray/|^ray::(IDLE|\w+Agent)")


@dataclass(frozen=True)
class Setup:
    model: str
    max_tokens: int
    engine_bytes: int
    store_bytes: int
    logs: Path

    def hook_times(self, name: str) -> Path:
        (folder := self.logs / f"hooks-{name}").mkdir(exist_ok=True)
        return folder


@dataclass(frozen=True)
class System:
    server: Server
    hook_times: Path
    others: Callable[[], list[psutil.Process]] = list

    def processes(self) -> list[psutil.Process]:
        return [*self.server.processes(), *self.others()]

    def daemons(self) -> list[psutil.Process]:
        """Returns Ray's own processes. No request goes through them."""
        found = []
        for process in self.others():
            with contextlib.suppress(psutil.NoSuchProcess):
                if _RAY_DAEMON.search(" ".join(process.cmdline()[:3])):
                    found.append(process)
        return found

    def pause_polling(self) -> None:
        """Stops Ray's daemons, which would tax the other systems."""
        for process in self.daemons():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def resume_polling(self) -> None:
        for process in self.others():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@contextlib.contextmanager
def with_none(setup: Setup) -> Iterator[System]:
    """The store's memory goes to vLLM's own cache."""
    with _server("none", VLLM, setup, setup.engine_bytes + setup.store_bytes) as server:
        yield System(server, setup.hook_times("none"))


@contextlib.contextmanager
def with_kvcluster(setup: Setup) -> Iterator[System]:
    before = set(psutil.Process().children())
    config = {"pool": {"size": setup.store_bytes, "device": "cpu"}}
    connector = {"kv_connector": "KVClusterConnector"}
    with kvcluster.local(config=config) as cluster:
        roots = set(psutil.Process().children()) - before
        address = {REDIS_URL_VARIABLE: cluster.redis_url}
        with _server("kvcluster", VLLM, setup, setup.engine_bytes, connector, address) as server:
            system = System(
                server,
                setup.hook_times("kvcluster"),
                lambda: [each for root in roots for each in (root, *root.children(True))],
            )
            try:
                yield system
            finally:
                system.resume_polling()


@contextlib.contextmanager
def with_lmcache(setup: Setup) -> Iterator[System]:
    mode = "engine_driven"
    with peers.lmcache_server(setup.store_bytes, mode, setup.logs) as store:
        connector = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_extra_config": {
                "lmcache.mp.host": "tcp://127.0.0.1",
                "lmcache.mp.port": store.wait().port,
                "lmcache.mp.mp_transfer_mode": mode,
            },
        }
        with _server("lmcache", LMCACHE, setup, setup.engine_bytes, connector) as server:
            yield System(server, setup.hook_times("lmcache"), store.processes)


@contextlib.contextmanager
def with_mooncake(setup: Setup) -> Iterator[System]:
    """The segment is in the engine's own process, so that a load is a memcpy."""
    with peers.mooncake_master(setup.logs) as master:
        config = setup.logs / "mooncake.json"
        settings = {
            "metadata_server": "P2PHANDSHAKE",
            "master_server_address": f"127.0.0.1:{master.wait().port}",
            "protocol": "tcp",
            "global_segment_size": setup.store_bytes,
            "local_buffer_size": 16 << 20,
        }
        config.write_text(json.dumps(settings))
        connector = {"kv_connector": "MooncakeStoreConnector"}
        variables = {"MOONCAKE_CONFIG_PATH": str(config), "MC_STORE_MEMCPY": "1"}
        with _server(
            "mooncake", MOONCAKE, setup, setup.engine_bytes, connector, variables
        ) as server:
            yield System(server, setup.hook_times("mooncake"), master.processes)


SYSTEMS = {
    "none": (VLLM, with_none),
    "kvcluster": (VLLM, with_kvcluster),
    "lmcache": (LMCACHE, with_lmcache),
    "mooncake": (MOONCAKE, with_mooncake),
}


def _server(
    name: str,
    environment: Environment,
    setup: Setup,
    cache_bytes: int,
    connector: Mapping[str, object] | None = None,
    variables: Mapping[str, str] | None = None,
) -> Server:
    arguments = [
        *(setup.model, "--dtype=float32", "--enforce-eager", f"--block-size={BLOCK_SIZE}"),
        *(f"--max-model-len={setup.max_tokens}", "--max-num-seqs=4"),
        *(f"--kv-cache-memory-bytes={cache_bytes}", "--enable-prefix-caching"),
        "--enable-prompt-tokens-details",
    ]
    if connector:
        both = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute", **connector}
        both["kv_connector_module_path"] = vllm_hooks.__name__
        arguments += ["--kv-transfer-config", json.dumps(both)]
    env = environment.variables(
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1",  # like an engine on a GPU, it leaves a core for the connector
        VLLM_SERVER_DEV_MODE="1",  # for /reset_prefix_cache
        PYTHONHASHSEED="0",
        **{vllm_hooks.FOLDER_VARIABLE: str(setup.hook_times(name)), **(variables or {})},
    )
    return Server(arguments, setup.logs / f"vllm-{name}.log", environment.python, env)
