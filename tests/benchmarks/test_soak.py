import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.soak_gauges import of_survivors, trend
from benchmarks.soak_prompts import (
    BLOCK,
    LONG_BLOCKS,
    PAGE_BYTES,
    POOL_PAGES,
    TP,
    Prompt,
    soak_model,
)
from kvcluster import Rank
from kvcluster.copy.paged import empty_layers
from kvcluster.pool.parts import RankLayout

LAYOUT = RankLayout.of(soak_model(), BLOCK, Rank(tp=TP))


def computed(prompt, rank=0, version=0):
    kv = empty_layers(LAYOUT, prompt.num_tokens, None)
    prompt.fill(kv, rank, version)
    return kv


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
    done, report = soak("benchmarks", "soak", "--seconds", "45", "--seed", "5")
    assert (done.returncode, report["failures"]) == (0, []), done.stderr
    assert report["wrong_bytes"] == report["overdue_calls"] == report["leaked_leases"] == 0
    assert report["loads"] > report["hits"] > 0
    assert report["served_after_invalidation"] == report["lost_pins"] == 0
    assert report["coverage"]["streamed_hits_larger_than_pool"] > 0
    assert report["coverage"]["resliced_hits"] > 0
    assert report["coverage"]["hits_from_disk"] > 0
    assert report["coverage"]["damaged_disk_pages"] > 0
    assert report["uncovered"] == [name for name, n in report["coverage"].items() if not n]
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
        keys = computed(prompt)[0][0].view(torch.uint8).numpy()
        for end in range(16, 97, 16):
            prefix = prompt.request.salt, prompt.request.tokens[:end].tobytes()
            content = keys[end - 16 : end].tobytes()
            assert by_prefix.setdefault(prefix, content) == content
    assert len(set(by_prefix.values())) == len(by_prefix) == 6 * 4 + 12 * 2


def test_the_model_is_hybrid_and_a_long_prompt_is_larger_than_the_pool():
    pages = {part.kind: part.page_bytes for part in LAYOUT.parts}
    assert pages.keys() == {"full", "window", "state"}
    assert pages["full"] * LONG_BLOCKS > POOL_PAGES * PAGE_BYTES


@pytest.mark.parametrize("layer", range(4))
def test_the_check_finds_one_wrong_byte_in_any_layer(layer):
    prompt = Prompt.of(1, 6)
    kv = computed(prompt)
    assert prompt.check(kv, 0, prompt.num_tokens, range(1)).wrong_bytes == 0
    kv[layer][1].view(torch.uint8).view(-1)[-8] ^= 1
    assert prompt.check(kv, 0, prompt.num_tokens, range(3)).wrong_bytes == 1


def test_the_check_refuses_another_ranks_bytes_and_another_boundarys_state():
    prompt = Prompt.of(1, 6)
    assert prompt.check(computed(prompt, rank=1), 0, prompt.num_tokens, range(1)).wrong_bytes
    kv = computed(prompt)
    kv[2] = computed(Prompt.of(1, 5))[2]
    assert prompt.check(kv, 0, prompt.num_tokens, range(1)).wrong_bytes


def test_the_check_tells_an_invalidated_version_from_one_that_is_still_allowed():
    prompt = Prompt.of(1, 6)
    kv = computed(prompt, version=2)
    allowed, late = (prompt.check(kv, 0, prompt.num_tokens, range(n, 4)) for n in (2, 3))
    assert (allowed.wrong_bytes, allowed.stale_bytes) == (0, 0)
    assert late.stale_bytes == late.num_bytes > 0


def test_a_leak_is_not_flat_but_warming_up_and_a_spike_are():
    assert trend("shard.descriptors", list(range(60, 100))).flat is False
    assert trend("shard.descriptors", [60, 70, 80, 90]).flat is None
    assert trend("shard.descriptors", [*range(10, 60, 5), *[60] * 29, 200]).flat
    assert trend("all.descriptors", [*[60] * 32, *[200] * 7, 60]).flat


def test_restarts_neither_look_like_a_leak_of_descriptors_nor_hide_one():
    restarted_early = [{1: 100, 2: 130} if n < 5 else {1: 100, 3: 4 * n} for n in range(40)]
    assert trend("all.descriptors", of_survivors(restarted_early)).flat
    restarted_late = [{1: 100 + 2 * n, 2: 130} if n < 30 else {1: 100 + 2 * n} for n in range(40)]
    assert trend("all.descriptors", of_survivors(restarted_late)).flat is False


def test_only_a_short_run_is_excused_for_caches_that_are_still_filling():
    samples = [(90 << 20) + n * (1 << 20) for n in range(40)]
    assert trend("shard.memory_bytes", samples, is_warm=False).flat
    assert trend("shard.memory_bytes", samples, is_warm=True).flat is False
