import json
import re
from types import SimpleNamespace

import pytest

from tests.builders import eventually, full, model_with, recurrent, saved_prompt
from tests.in_process import InProcessCluster, room_for
from tests.redis_process import RedisProcess


def between_frames(monkeypatch, *steps):
    """Each pause of the watch runs the next step. After the last, Ctrl-C."""
    waiting = list(steps)

    def pause(_):
        if not waiting:
            raise KeyboardInterrupt
        waiting.pop(0)()

    monkeypatch.setattr("kvcluster.cli.status.time", SimpleNamespace(sleep=pause))


@pytest.mark.parametrize("is_terminal", ["0", "1"])
def test_a_bar_follows_its_band(start, command, monkeypatch, is_terminal):
    cluster = start(nodes=1, pool_bytes=room_for(8))
    worker = cluster.attach("[red]a", node=0)

    def fill_half():
        saved_prompt(worker, 5)
        eventually(lambda: cluster.status()["shards"][0]["pages"] == 5)

    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    between_frames(monkeypatch, fill_half)
    done = command("status", cluster.name, "--redis-url", cluster.redis_url, "--watch")
    bars = re.findall("[█░]+", re.sub(r"\x1b\[[\d;]*m", "", done.out))
    assert (bars[0], bars[-1]) == ("░" * 30, "█" * 15 + "░" * 15)
    assert "[red]a" in done.out
    assert done.status == 130


def test_each_band_of_each_tier_has_a_bar(start, command):
    cluster = start(nodes=1, model=model_with(full(0), recurrent(1)), host_bytes=1 << 20)
    eventually(lambda: cluster.status()["shards"][0]["sub_pools"])
    out = command("status", cluster.name, "--redis-url", cluster.redis_url).out
    assert re.findall(r"(pool|host) +(\w+) +░", out) == [
        (tier, band) for tier in ("pool", "host") for band in ("full", "state")
    ]


def test_a_watch_goes_on_through_an_outage(command, monkeypatch, tmp_path):
    with RedisProcess(tmp_path) as server, InProcessCluster(server.url, nodes=1) as cluster:

        def restart():
            server.start()
            eventually(lambda: cluster.status()["shards"])

        between_frames(monkeypatch, server.stop, restart)
        out = command("status", "--redis-url", server.url, "--watch", "--json").out
    before, during, after = map(json.loads, out.splitlines())
    assert len(before["shards"]) == len(after["shards"]) == 1
    assert "is unavailable" in during["error"]
