"""The other caches: their environments, their servers, and the network that they are kept in."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.apart import Apart
from benchmarks.vllm_server import Child, free_port

ROOT = Path(__file__).resolve().parents[1]
LMCACHE_CHUNK_TOKENS = 256
LMCACHE_MODES = ("engine_driven", "lmcache_driven")

_OFFLINE = ROOT / "scripts/offline.sh"


@dataclass(frozen=True)
class Environment:
    """One that `make setup-peers` creates."""

    name: str

    @property
    def folder(self) -> Path:
        return ROOT / f".venv-{self.name}"

    @property
    def python(self) -> str:
        return str(self.folder / "bin/python")

    @property
    def is_installed(self) -> bool:
        return Path(self.python).exists()

    def why_unusable(self) -> str | None:
        if not self.is_installed:
            return f"{self.folder.name} is not installed; run make setup-peers"
        if not _is_offline():
            return "scripts/offline.sh cannot make a network namespace here"
        return None

    def variables(self, **more: str) -> dict[str, str]:
        paths = {"LD_LIBRARY_PATH": self.folder / "libs", "PYTHONPATH": ROOT}
        joined = {
            name: os.pathsep.join(filter(None, (os.environ.get(name), str(path))))
            for name, path in paths.items()
        }
        return {**os.environ, **joined, **more}

    def host(self, target: str, arguments: tuple[object, ...], log: Path, **more: str) -> Apart:
        return Apart(target, arguments, log, self.python, self.variables(**more))


VLLM, LMCACHE, MOONCAKE = map(Environment, ("vllm", "lmcache", "mooncake"))


def go_offline(*environments: Environment) -> None:
    """Starts this command again with only loopback, if it is going to run any of them.

    They would listen on every address and report usage. Where no namespace can be made this
    returns, and `why_unusable` keeps them from running.
    """
    if _is_offline() or not any(each.is_installed for each in environments):
        return
    # Otherwise a namespace that never passes the check would be entered for ever.
    check = "import sys, benchmarks.peers as peers; sys.exit(not peers._is_offline())"
    trial = subprocess.run([_OFFLINE, sys.executable, "-c", check], capture_output=True, cwd=ROOT)
    if trial.returncode == 0:
        os.execv(_OFFLINE, [str(_OFFLINE), sys.executable, *sys.orig_argv[1:]])


@contextlib.contextmanager
def log_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kvcluster-benchmark-") as folder:
        yield Path(folder)


def mooncake_master(logs: Path) -> Child:
    port = free_port()
    command = [
        *(str(MOONCAKE.folder / "bin/mooncake_master"), "--rpc_address=127.0.0.1"),
        *(f"--rpc_port={port}", "--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"),
    ]
    return Child(command, port, logs / "mooncake-master.log", MOONCAKE.variables())


@contextlib.contextmanager
def lmcache_server(num_bytes: int, mode: str, logs: Path, *options: str) -> Iterator[Child]:
    """Either mode moves KV through shared memory, and not through a socket."""
    port, segment = free_port(), f"lmcache_benchmark_{uuid.uuid4().hex}"
    shared: Sequence[str] = [f"--shm-name={segment}"] if mode == "engine_driven" else []
    command = [
        *(str(LMCACHE.folder / "bin/lmcache"), "server", "--host=127.0.0.1", f"--port={port}"),
        *("--http-host=127.0.0.1", f"--http-port={free_port()}", "--disable-observability"),
        *(f"--l1-size-gb={num_bytes / 2**30}", "--no-l1-use-lazy", "--eviction-policy=LRU"),
        *(f"--chunk-size={LMCACHE_CHUNK_TOKENS}", f"--supported-transfer-mode={mode}", *shared),
        *options,
    ]
    try:
        with Child(command, port, logs / f"lmcache-{mode}.log", LMCACHE.variables()) as server:
            yield server
    finally:
        for path in Path("/dev/shm").glob(f"*{segment}*"):
            path.unlink(missing_ok=True)


def _is_offline() -> bool:
    # A new namespace may have the kernel's fallback tunnels, which are down and have no route.
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    names = {name for _, name in socket.if_nameindex()} - {"lo", "sit0", "tunl0", "ip6tnl0"}
    return not (routes or names) and os.environ.get("LMCACHE_TRACK_USAGE") == "false"
