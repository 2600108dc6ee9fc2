"""What a silent shard costs its own engines and its peers."""

import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

from kvcluster.errors import UnavailableError
from kvcluster.shard import peers
from tests.builders import eventually
from tests.faults.farm import Saved
from tests.in_process import InProcessCluster


def test_a_load_on_a_wedged_shard_ends_with_a_missed_heartbeat_and_not_with_pull_s(redis_server):
    timeouts = {"call_s": 0.5, "pull_s": 3600, "lease_s": 7200}
    with InProcessCluster(redis_server.url, 1, timeouts=timeouts) as shards:
        a = shards.attach("a")
        saved = Saved.at(a)
        with shards.shards[0].contents:
            assert saved.load(a) == 0
        assert a.stats()["failed_loads.shard"] == 1
        eventually(lambda: saved.hits(a))
        eventually(lambda: not shards.leases(0))


def test_one_load_at_a_time_waits_for_a_silent_peer(redis_server, monkeypatch, stack):
    monkeypatch.setattr(peers, "_SHUN_S", 0)
    shards = stack.enter_context(InProcessCluster(redis_server.url, cache={"spill": False}))
    a, b = shards.attach("a", node=0), shards.attach("b", node=1)
    prompts, gives_up = [Saved.at(a) for _ in range(5)], threading.Event()

    def stay_silent(*_):
        gives_up.wait()
        raise UnavailableError("it did not answer in time")

    shards.before_peer_call = stay_silent
    gives_up.set()
    assert prompts[0].load(b) == 0
    gives_up.clear()
    threads = stack.enter_context(ThreadPoolExecutor(4))
    stack.callback(gives_up.set)
    loads = as_completed([threads.submit(each.load, b) for each in prompts[1:]])
    assert [next(loads).result() for _ in range(3)] == [0, 0, 0]
    gives_up.set()
    assert next(loads).result() == 0
    assert shards.counters(1)["failed_pulls.peer"] == 2
    shards.before_peer_call = lambda *_: None
    assert all(each.hits(b) for each in prompts)
