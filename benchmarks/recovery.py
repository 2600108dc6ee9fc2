"""How long each fault lasts with the default timeouts.

Run it as `python -m benchmarks.recovery --rounds 3`.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Annotated, Any

import psutil
import redis
import typer

import kvcluster
from benchmarks.race import Figure
from benchmarks.report import Report
from benchmarks.soak_faults import RECOVERY_LIMIT_S, listening_on, shard_records, wait_until
from benchmarks.soak_gauges import index_entries
from kvcluster import Cluster, KVClusterError, ModelSpec, Request, Worker
from kvcluster.cli.main import Json, main
from kvcluster.config.schema import Timeouts

NUM_BLOCKS = 100_000
PROMPT_TOKENS = 2000 * 16
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "hidden_size": 8,
    "vocab_size": 1000,
    "dtype": "bfloat16",
}
_STEADY_S = 1.0


class Trials:
    """One shard holds all the blocks, and the other is the one that fails."""

    def __init__(self, cluster: Cluster) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._cluster = cluster
        self._redis: Any = redis.Redis.from_url(cluster.redis_url)
        self._victim = shard_records(cluster)[1]
        self._a, self._b = cluster.attach("a", node=0), cluster.attach("b", node=1)
        self._short = Request([1] * 17, salt="0")
        self._requests = [
            Request([1] * (PROMPT_TOKENS + 1), salt=str(number))
            for number in range(NUM_BLOCKS * 16 // PROMPT_TOKENS)
        ]
        for request in self._requests:
            self._a.save(request, self._a.empty_kv(PROMPT_TOKENS))
        self._until(self._is_whole)

    def run(self) -> None:
        self._redis_process().kill()
        self._use_during("redis_killed", 0.5)
        self._until(self._redis.ping)
        self._time_index("redis_restarted")

        process = self._redis_process()
        process.suspend()
        self._use_during("redis_frozen", Timeouts().lapse_s + 0.5)
        process.resume()
        self._time_index("redis_thawed")

        listening_on(self._victim.socket).kill()
        self._time_shard("shard_killed")

        listening_on(self._victim.control).kill()
        listening_on(self._victim.socket).kill()
        self._time_shard("shard_and_supervisor_killed")

        listening_on(self._victim.socket).suspend()
        self._time_shard("shard_frozen")

    def _use_during(self, outage: str, seconds: float) -> None:
        ends_at, lookups, loads = time.monotonic() + seconds, [], []
        while (began_at := time.monotonic()) < ends_at:
            reason = self._cluster.lookup(self._requests[0]).reason
            looked_up_at = time.monotonic()
            if not (reason and self._hits(self._a)):
                raise KVClusterError(f"{outage}: a lookup did not fail, or a local hit did")
            lookups.append(looked_up_at - began_at)
            loads.append(time.monotonic() - looked_up_at)
            time.sleep(0.02)
        self.seconds[f"{outage}.slowest_lookup"].append(max(lookups))
        self.seconds[f"{outage}.slowest_local_hit"].append(max(loads))

    def _time_index(self, fault: str) -> None:
        """Until it is whole and stays so: a lapsed shard's entries are swept and sent again."""
        began_at = time.monotonic()
        whole_at = self._until(self._is_whole)
        while wait_until(lambda: not self._is_whole(), _STEADY_S):
            whole_at = self._until(self._is_whole)
        self.seconds[f"{fault}.index_whole"].append(whole_at - began_at)

    def _time_shard(self, fault: str) -> None:
        began_at = time.monotonic()
        if self._hits(self._b):  # its threads had not all taken the signal yet
            self._hits(self._b)
        self.seconds[f"{fault}.first_miss"].append(time.monotonic() - began_at)
        self.seconds[f"{fault}.serving"].append(self._until(lambda: self._hits(self._b)) - began_at)

    def _hits(self, worker: Worker) -> bool:
        return worker.load(self._short, worker.empty_kv(16)) == 16

    def _is_whole(self) -> bool:
        return index_entries(self._redis) >= NUM_BLOCKS and all(
            self._cluster.lookup(each).tokens == PROMPT_TOKENS for each in self._requests
        )

    def _until(self, condition: Callable[[], object]) -> float:
        if not wait_until(condition, RECOVERY_LIMIT_S):
            raise KVClusterError(f"the cluster did not recover within {RECOVERY_LIMIT_S:g} s")
        return time.monotonic()

    def _redis_process(self) -> psutil.Process:
        return psutil.Process(self._redis.info("server")["process_id"])


def command(
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Of each fault.")] = 3,
    as_json: Json = False,
) -> None:
    """Time the recovery from Redis and shard failures, with an index of 100,000 blocks."""
    logging.getLogger("kvcluster").setLevel(logging.ERROR)
    config = {"pool": {"size": "64MiB", "device": "cpu"}, "cache": {"spill": False}}
    with kvcluster.local(ModelSpec.from_hf(MODEL), nodes=2, config=config) as cluster:
        trials = Trials(cluster)
        for _ in range(rounds):
            trials.run()
    report = Report({"blocks": NUM_BLOCKS, "rounds": rounds})
    for name, seconds in trials.seconds.items():
        times = [1000 * each for each in seconds]
        report.figures[name] = Figure(
            median=median(times), low=min(times), high=max(times), unit="ms"
        )
    report.show(as_json)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command()(command)
    main(app)
