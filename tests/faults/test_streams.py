"""Hits that stream through the window, while their owner or their engine fails."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvcluster.shard.read_leases import ReadLeases
from tests.builders import eventually, kv_bytes
from tests.faults import traps
from tests.faults.farm import TIMEOUTS, Saved
from tests.in_process import InProcessCluster, room_for

LONG_PAGES = 2000
"""More than a stream may have in the window at once, and than the puller has room for."""
CALL_S = 2

FREEZING_ENGINE = """
import os, signal, sys, threading, kvcluster
from concurrent.futures import ThreadPoolExecutor
from kvcluster.client.pages import Copy

url, salt, num_tokens = *sys.argv[1:3], int(sys.argv[3])
worker = kvcluster.connect(redis_url=url).attach("freezing", node=1, shard=0)
request = kvcluster.Request([n % 1000 for n in range(num_tokens + 1)], salt=salt)
copy = Copy.run

def freeze():
    Copy.run = copy
    os.kill(os.getpid(), signal.SIGSTOP)

both_have_ranges = threading.Barrier(2, freeze)
Copy.run = lambda *a, **k: (both_have_ranges.wait(), copy(*a, **k))
with ThreadPoolExecutor(2) as threads:  # two streams take the whole window
    print(*threads.map(lambda _: worker.load(request, worker.empty_kv(num_tokens)), range(2)))
"""


@pytest.fixture
def puller(farm):
    """Half of its pool is pinned, so a long hit cannot be pulled into it and must stream."""
    farm.link(farm.a, farm.b)
    pinned = Saved.at(farm.b, 1000)
    eventually(lambda: farm.cluster.pin(pinned.request, 300) == pinned.tokens)
    yield farm.b
    farm.cluster.pin(pinned.request, 0)
    eventually(lambda: farm.window_share(farm.b) == 0)


def total(worker, prefix):
    return sum(count for name, count in worker.stats().items() if name.startswith(prefix))


@pytest.mark.slow
def test_an_owner_killed_in_mid_stream_is_a_counted_miss_within_the_deadline(
    farm, puller, tmp_path
):
    saved, process = Saved.at(farm.a, LONG_PAGES), farm.process(farm.a)
    flag = tmp_path / "died"  # at the end of its fourth range
    farm.trap(farm.a, "shard.read_leases.ReadLeases.close_range", traps.die_if_first, flag, 3)
    failures = total(puller, "failed_pulls.")
    with puller.hold(saved.request) as hit:
        assert (hit.tokens, flag.exists()) == (saved.tokens, False)
        loaded, began_at = hit.empty_kv(), time.monotonic()
        assert hit.read(loaded) == 0
        assert time.monotonic() - began_at < TIMEOUTS["pull_s"] + 2 * CALL_S
    assert total(puller, "failed_pulls.") == failures + 1
    eventually(lambda: not process.is_running())


@pytest.mark.slow
def test_another_holder_finishes_the_stream_of_an_owner_that_is_killed(farm, puller, tmp_path):
    saved, holders = Saved.at(farm.a, LONG_PAGES), (farm.a, farm.c)
    assert farm.c.save(saved.request, saved.kv) == saved.tokens
    processes, flag = list(map(farm.process, holders)), tmp_path / "died"
    for holder in holders:  # the puller may choose either
        farm.trap(holder, "shard.read_leases.ReadLeases.close_range", traps.die_if_first, flag, 1)
    assert saved.hits(puller)
    assert flag.exists()
    eventually(lambda: sum(each.is_running() for each in processes) == 1)


@pytest.mark.slow
def test_an_engine_frozen_in_mid_stream_does_not_keep_others_from_the_window(farm, puller, stack):
    saved = Saved.at(farm.a, LONG_PAGES)
    arguments = [farm.cluster.redis_url, saved.request.salt, str(saved.tokens)]
    command = [sys.executable, "-c", FREEZING_ENGINE, *arguments]
    threads = stack.enter_context(ThreadPoolExecutor(1))
    engine = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(engine.kill)
    process = psutil.Process(engine.pid)
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    eventually(lambda: farm.window_share(puller) == 1)
    assert threads.submit(saved.hits, puller).result(timeout=60)
    assert process.status() == psutil.STATUS_STOPPED
    eventually(lambda: farm.window_share(puller) == 0)
    process.resume()  # it copies from slots that have since held other pages
    assert engine.stdout.readline() == b"0 0\n"


def test_a_lease_that_ends_under_two_ranges_at_once_is_taken_again(redis_server, monkeypatch):
    sizes = {"pool_bytes": room_for(16), "host_bytes": room_for(128)}
    with InProcessCluster(redis_server.url, **sizes) as shards:
        a, b = shards.attach("a", node=0), shards.attach("b", node=1)
        saved, open_range, tickets = Saved.at(a, 64), ReadLeases.open_range, []
        both_have_asked = threading.Barrier(2, timeout=60)

        def end_the_first_lease(leases, ticket, pages):
            tickets.append(ticket)
            if len(tickets) <= 2:
                leases.end(ticket)
                both_have_asked.wait()
            return open_range(leases, ticket, pages)

        monkeypatch.setattr(ReadLeases, "open_range", end_the_first_lease)
        loaded = b.empty_kv(saved.tokens)
        assert b.load(saved.request, loaded) == saved.tokens
        assert kv_bytes(loaded, saved.tokens) == kv_bytes(saved.kv, saved.tokens)
        assert shards.counters(1)["failed_pulls.ticket"] >= 2
