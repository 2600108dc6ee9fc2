import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak_gauges import trend
from benchmarks.soak_prompts import Prompt


def soak(*command):
    done = subprocess.run(
        [sys.executable, "-m", *command, "--json"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.stdout, done.stderr
    return done, json.loads(done.stdout)


@pytest.mark.slow
def test_a_short_soak_passes():
    done, report = soak("benchmarks", "soak", "--seconds", "30", "--seed", "5")
    assert (done.returncode, report["failures"]) == (0, []), done.stderr
    assert report["wrong_bytes"] == report["overdue_calls"] == report["leaked_leases"] == 0
    assert report["loads"] > report["hits"] > 0
    assert report["faults"] > 0
    assert report["recovery_s"] > 0
    exercised = {"host_evictions", "promoted_bytes", "pulled_bytes.mapped", "pulled_bytes.tcp"}
    assert exercised | {"spilled_bytes", "prefetches"} <= report["shard_counters"].keys()


@pytest.mark.slow
def test_corruption_behind_the_checksum_fails_the_job():
    done, report = soak("ray_jobs.soak", "--seconds", "1", "--corrupt")
    assert done.returncode == 1
    assert report["wrong_bytes"] > 0
    assert done.stderr.splitlines()[-1].startswith("kvcluster: the soak failed: wrong_bytes is")


def test_two_blocks_have_the_same_bytes_only_after_the_same_prefix():
    by_prefix = {}
    for conversation in range(12):
        prompt = Prompt.of(conversation, 6)
        for end in range(16, 97, 16):
            prefix = prompt.request.salt, prompt.request.tokens[:end].tobytes()
            content = prompt.content[:, :, end - 16 : end].tobytes()
            assert by_prefix.setdefault(prefix, content) == content
    assert len(set(by_prefix.values())) == len(by_prefix) == 6 * 4 + 12 * 2


def test_a_leak_is_not_flat_but_warming_up_and_a_spike_are():
    assert trend("shard.descriptors", list(range(60, 100))).flat is False
    assert trend("shard.descriptors", [60, 70, 80, 90]).flat is None
    assert trend("shard.descriptors", [*range(10, 60, 5), *[60] * 29, 200]).flat
