"""Real Redis servers on loopback: one alone, a cluster, or a pair under Sentinel."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import redis

from benchmarks.race import BenchmarkError
from benchmarks.vllm_server import Child, free_port
from kvcluster.deploy.local import find_redis_server
from kvcluster.errors import ConfigError

FAILURE_TIMEOUT_MS = 2000
"""The silence after which the other servers take one for dead."""
_NUM_SLOTS = 16384
_PATIENCE_S = 120


class Server:
    def __init__(self, stack: contextlib.ExitStack, folder: Path, *lines: str) -> None:
        """`lines` go into its config file."""
        if (program := find_redis_server()) is None:
            raise ConfigError("this needs redis-server or valkey-server; run make setup")
        self.port = free_port()
        (folder := folder / str(self.port)).mkdir()
        common = "bind 127.0.0.1", f"port {self.port}", f'dir "{folder}"'
        is_sentinel = any(line.startswith("sentinel") for line in lines)
        own = () if is_sentinel else ('save ""', "repl-diskless-sync-delay 0")
        (folder / "redis.conf").write_text("\n".join((*common, *own, *lines)))
        command = [program, str(folder / "redis.conf"), *["--sentinel"] * is_sentinel]
        self._child = stack.enter_context(Child(command, self.port, folder / "redis.log"))
        self.client: Any = stack.enter_context(redis.Redis.from_url(f"redis://{self.address}"))

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def wait(self) -> "Server":
        self._child.wait()
        return self

    def kill(self) -> None:
        for process in self._child.processes():
            process.kill()

    def await_copy(self) -> None:
        _until(lambda: self.client.info("replication").get("master_link_status") == "up")


class Lone:
    def __init__(self, stack: contextlib.ExitStack, folder: Path) -> None:
        self.primaries = [Server(stack, folder).wait()]
        self.url = f"redis://{self.primaries[0].address}/0"


class Clustered:
    """Three primaries. Its `url` names only the first, which `fail_over` kills."""

    def __init__(
        self, stack: contextlib.ExitStack, folder: Path, has_replica: bool = False
    ) -> None:
        """With `has_replica`, the first primary has one."""
        settings = "cluster-enabled yes", f"cluster-node-timeout {FAILURE_TIMEOUT_MS}"
        buses = [free_port() for _ in range(3 + has_replica)]
        servers = [Server(stack, folder, *settings, f"cluster-port {bus}") for bus in buses]
        self.primaries, self._replicas = servers[:3], servers[3:]
        self.url = f"redis://{servers[0].address}"
        self._ids = {each: _cluster(each.wait(), "MYID") for each in servers}
        for number, each in enumerate(self.primaries):
            first, stop = (_NUM_SLOTS * at // 3 for at in (number, number + 1))
            _cluster(each, "ADDSLOTSRANGE", first, stop - 1)
            _cluster(each, "SET-CONFIG-EPOCH", number + 1)
        for each in servers:
            for other, bus in zip(servers, buses, strict=True):
                _cluster(each, "MEET", "127.0.0.1", other.port, bus)
        for replica, primary in zip(self._replicas, self.primaries, strict=False):
            _until(lambda: _cluster(replica, "REPLICATE", self._ids[primary]))  # noqa: B023
            replica.await_copy()
        _until(lambda: all(map(self._knows_all, servers)))

    def move_a_slot(self, source: Server, key: bytes) -> None:
        """Moves the slot of that key to the next primary, in the steps that redis-cli takes."""
        target = self.primaries[self.primaries.index(source) - 1]
        slot = _cluster(source, "KEYSLOT", key)
        _cluster(target, "SETSLOT", slot, "IMPORTING", self._ids[source])
        _cluster(source, "SETSLOT", slot, "MIGRATING", self._ids[target])
        while keys := _cluster(source, "GETKEYSINSLOT", slot, 100):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 10_000)
        for each in dict.fromkeys((target, source, *self.primaries)):
            _cluster(each, "SETSLOT", slot, "NODE", self._ids[target])
        # A node that took a slot before it had heard of the last move could lose it to gossip.
        _until(lambda: len(set(map(_epochs_known_to, self.primaries))) == 1)

    def reshard(self, limit: int) -> int:
        """Moves the slots of up to so many keys of each primary, and returns how many moved."""
        count = 0
        for source in self.primaries:
            for key in source.client.scan(0, count=limit)[1][:limit]:
                with contextlib.suppress(redis.exceptions.MovedError):  # with an earlier key
                    if source.client.exists(key):
                        self.move_a_slot(source, key)
                        count += 1
        return count

    def fail_over(self) -> None:
        """Kills the first primary. It does not wait for its replica's election."""
        self.primaries[0].kill()
        self.primaries[0] = self._replicas.pop()

    def _knows_all(self, server: Server) -> bool:
        nodes = _cluster(server, "NODES")
        is_up = b"cluster_state:ok" in _cluster(server, "INFO")
        return is_up and nodes.count(b"slave") == len(self._replicas) and b"handshake" not in nodes


class Watched:
    """A primary and its replica, under one Sentinel."""

    def __init__(self, stack: contextlib.ExitStack, folder: Path) -> None:
        primary = Server(stack, folder).wait()
        self._replica = Server(stack, folder, f"replicaof 127.0.0.1 {primary.port}").wait()
        self._replica.await_copy()
        sentinel = Server(
            stack,
            folder,
            f"sentinel monitor index 127.0.0.1 {primary.port} 1",
            f"sentinel down-after-milliseconds index {FAILURE_TIMEOUT_MS}",
        ).wait()
        _until(lambda: [e for e in sentinel.client.sentinel_slaves("index") if e["master-port"]])
        self.primaries = [primary]
        self.url = f"redis+sentinel://{sentinel.address}/index"

    def fail_over(self) -> None:
        """Kills the primary. It does not wait for the replica's promotion."""
        self.primaries[0].kill()
        self.primaries[0] = self._replica


@contextlib.contextmanager
def private_redis(folder: Path) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        yield Lone(stack, folder).url


def cpu_seconds(servers: Sequence[Server]) -> float:
    infos = (each.client.info("cpu") for each in servers)
    return float(sum(info["used_cpu_sys"] + info["used_cpu_user"] for info in infos))


def _cluster(server: Server, *arguments: object) -> Any:
    return server.client.execute_command("CLUSTER", *arguments)


def _epochs_known_to(server: Server) -> frozenset[tuple[bytes, bytes]]:
    nodes = map(bytes.split, _cluster(server, "NODES").splitlines())
    return frozenset((fields[0], fields[6]) for fields in nodes if b"master" in fields[2])


def _until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        with contextlib.suppress(redis.ResponseError):
            if condition():
                return
        time.sleep(0.05)
    raise BenchmarkError(f"the Redis servers did not get ready in {_PATIENCE_S} s")
