"""Two Ray nodes, each in a network namespace of its own, joined by a bridge in a third.

None of the three has a link to the host's network, or a route to anywhere else.
"""

import ctypes
import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvcluster
from kvcluster.config.files import load_config
from kvcluster.deploy.local import LocalCluster
from kvcluster.deploy.local_networks import CLONE_NEWNET, OWN_NAMESPACE, Network, inside
from kvcluster.deploy.resolving import resolve_geometry
from tests.builders import TINY_PAGE_BYTES, eventually, tiny_model
from tests.faults.farm import Saved

pytestmark = pytest.mark.slow

IP = shutil.which("ip", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))


def new_namespace(stack):
    """It has no name, and goes with its last descriptor and process."""

    def unshare():
        if ctypes.CDLL(None).unshare(CLONE_NEWNET):
            pytest.skip("needs root, with the right to make network namespaces")
        return os.open(OWN_NAMESPACE, os.O_RDONLY)

    with ThreadPoolExecutor(1) as thread:
        descriptor = thread.submit(unshare).result()
    stack.callback(os.close, descriptor)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def ip(namespace, arguments):
    with inside(namespace):
        return subprocess.check_output([IP, *arguments.split()])


@pytest.fixture
def switch(stack):
    """The bridge's namespace, and the nodes' networks."""
    if IP is None:
        pytest.skip("needs the ip command, from iproute2")
    outer = new_namespace(stack)
    networks = [Network(new_namespace(stack), f"10.77.0.{node + 1}") for node in range(2)]
    ip(outer, "link add name switch up type bridge")
    for node, own in enumerate(networks):
        ip(outer, f"link add name port{node} type veth peer name eth0 netns {own.namespace}")
        ip(outer, f"link set dev port{node} master switch up")
        ip(own.namespace, f"address add {own.address}/24 dev eth0")
        for device in ("lo", "eth0"):
            ip(own.namespace, f"link set dev {device} up")
    return outer, networks


def test_blocks_cross_a_link_miss_while_it_is_cut_and_hit_once_it_heals(switch, stack):
    outer, networks = switch
    here, there = (each.namespace for each in networks)
    timeouts = {"index_s": 1, "pull_s": 3}
    pool, cache = {"size": "4MiB", "device": "cpu"}, {"spill": False}  # only pulls may cross
    config = load_config({"pool": pool, "cache": cache, "timeouts": timeouts})
    with inside(here):
        ray = LocalCluster(2, config, resolve_geometry(config, tiny_model()), False, networks)
        stack.callback(ray.close)
        # Redis is on a socket file, so it goes on listing pages that cannot be reached.
        cluster = stack.enter_context(kvcluster.connect(redis_url=ray.started.redis_url))
        a = cluster.attach("a", node=0)
        first, second = Saved.at(a, 600), Saved.at(a, 600)

    def sent_to_b():
        (port,) = json.loads(ip(outer, "-json -stats link show dev port1"))
        return port["stats64"]["tx"]["bytes"]

    with inside(there):
        b, before = cluster.attach("b", node=1), sent_to_b()
        eventually(lambda: first.hits(b))
        assert sent_to_b() - before > b.stats()["pulled_bytes.tcp"] == 600 * TINY_PAGE_BYTES

        ip(outer, "link set dev port1 nomaster")  # packets vanish, and neither end is told
        cut_at = time.monotonic()
        assert cluster.lookup(second.request).tokens == second.tokens
        while time.monotonic() < cut_at + 1.5 * config.timeouts.lapse_s:
            assert second.load(b) == 0
            assert first.hits(b)
            time.sleep(0.2)
        # The shard answered each load itself, so within `pull_s`, and no call to it timed out.
        assert b.stats()["failed_pulls.peer"]
        assert "failed_loads.shard" not in b.stats()

        ip(outer, "link set dev port1 master switch")
        healed_at = time.monotonic()
        eventually(lambda: second.hits(b))
        print(f"hits returned {time.monotonic() - healed_at:.1f} s after the link did")
        back = Saved.at(b)
    with inside(here):
        eventually(lambda: back.hits(a))
