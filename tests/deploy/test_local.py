"""Local mode keeps to loopback, and leaves nothing behind however it ends."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import kvcluster
from kvcluster.deploy import local
from kvcluster.errors import ConfigError
from tests.builders import eventually, fresh_request, kv_bytes, random_kv, tiny_model
from tests.deploy.commands import KVCLUSTER, write_config


def keepers_of(owner):
    def is_keeper(process):
        with contextlib.suppress(psutil.Error):
            return "kvcluster.deploy.local_keeper" in process.cmdline()

    return set(filter(is_keeper, psutil.Process(owner).children()))


def shared_memory_of(process):
    """The inode and path of each file in /dev/shm that it maps."""
    with contextlib.suppress(OSError):
        rows = map(str.split, Path(f"/proc/{process.pid}/maps").read_text().splitlines())
        return {(row[4], row[5]) for row in rows if row[5:] and row[5].startswith("/dev/shm/")}
    return set()


class Footprint:
    """What a running local cluster has on this machine."""

    def __init__(self, keeper):
        self.scratch = Path(keeper.cwd())
        self.processes = [keeper, *keeper.children(recursive=True)]
        self.shared_memory = set().union(*map(shared_memory_of, self.processes))

    def listening(self):
        addresses = []
        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                addresses += [each.laddr for each in process.net_connections() if not each.raddr]
        return addresses

    def remains(self):
        left = [path for _, path in self.shared_memory if os.path.exists(path)]
        left += [self.scratch] * self.scratch.exists()
        left += self.shared_memory & shared_memory_of(psutil.Process())
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_ours = process in self.processes or str(self.scratch) in str(process.cmdline())
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    left.append(process)
        return left


@contextlib.contextmanager
def up_locally(folder, nodes, *options, env=None):
    """`kvcluster up --local`, as the foreground job of a terminal."""
    with subprocess.Popen(
        [*KVCLUSTER, "up", write_config(folder), "--local", str(nodes), *options],
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as owner:
        try:
            yield owner
        finally:
            owner.kill()


def press_ctrl_c(owner):
    os.killpg(owner.pid, signal.SIGINT)
    assert owner.communicate()[1].strip() == ""
    assert owner.returncode == 130


def load_across_nodes(cluster):
    request = fresh_request(100)
    with cluster.attach("a", node=0) as a, cluster.attach("b", node=1) as b:
        kv, loaded = random_kv(a, 100), b.empty_kv(100)
        assert a.save(request, kv) == 96
        eventually(lambda: cluster.lookup(request).tokens == 96)
        assert b.load(request, loaded) == 96
        assert kv_bytes(loaded, 96) == kv_bytes(kv, 96)
        assert b.stats()["pulled_bytes.tcp"] == len(kv_bytes(kv, 96))


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


@pytest.mark.slow
def test_it_keeps_to_loopback_and_ctrl_c_removes_it(tmp_path):
    log = tmp_path / "audit"
    audited = {"PYTHONPATH": str(Path(__file__).with_name("audit")), "AUDIT_LOG": str(log)}
    with up_locally(tmp_path, 2, "--json", env=audited) as owner:
        state = json.loads(owner.stdout.readline() or pytest.fail(owner.stderr.read()))
        with kvcluster.connect(redis_url=state["environment"]["KVCLUSTER_REDIS_URL"]) as cluster:
            load_across_nodes(cluster)
        footprint = Footprint(*keepers_of(owner.pid))
        listening = footprint.listening()
        assert state["dashboard"] in [f"http://{ip}:{port}" for ip, port in listening]
        assert [address for address in listening if not is_loopback(address)] == []
        assert footprint.shared_memory

        press_ctrl_c(owner)

    assert footprint.remains() == []
    events = [json.loads(line) for line in log.read_text().splitlines()]
    assert [each for each in events if each["event"] != "start"] == []
    assert {shard["pid"] for shard in state["shards"]} <= {each["pid"] for each in events}
    assert any("dashboard.py" in each["target"] for each in events)


@pytest.mark.slow
def test_ctrl_c_while_it_starts_removes_it(tmp_path):
    with up_locally(tmp_path, 2) as owner:
        (keeper,) = eventually(lambda: keepers_of(owner.pid))

        def ray_is_starting():
            with contextlib.suppress(psutil.NoSuchProcess):
                return "gcs_server" in [each.name() for each in keeper.children(recursive=True)]

        eventually(ray_is_starting)
        footprint = Footprint(keeper)
        press_ctrl_c(owner)
    assert footprint.remains() == []


@pytest.mark.slow
def test_it_goes_when_its_owner_is_killed(tmp_path):
    with up_locally(tmp_path, 1) as owner:
        assert "Ctrl-C stops it.\n" in owner.stdout
        footprint = Footprint(*keepers_of(owner.pid))
        assert footprint.remains()
        os.killpg(owner.pid, signal.SIGKILL)
    eventually(lambda: not footprint.remains())


@pytest.mark.slow
def test_without_redis_the_index_is_in_memory_and_close_removes_it(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(local, "find_redis_server", lambda: None)
    others = keepers_of(os.getpid())
    config = {"pool": {"size": "4MiB", "device": "cpu"}}
    with kvcluster.local(tiny_model(), nodes=2, config=config) as cluster:
        assert caplog.messages == [
            "kvcluster: no redis-server or valkey-server found, so the index is in memory"
        ]
        assert cluster.status()["index"] == "memory"
        load_across_nodes(cluster)
        footprint = Footprint(*keepers_of(os.getpid()) - others)
    assert footprint.remains() == []


def test_a_server_is_found_beside_python_then_on_path(monkeypatch, tmp_path):
    venv, path = tmp_path / "venv", tmp_path / "path"
    monkeypatch.setattr(sys, "executable", str(venv / "python"))
    monkeypatch.setenv("PATH", str(path))
    assert local.find_redis_server() is None
    for program in (path / "valkey-server", path / "redis-server", venv / "redis-server"):
        program.parent.mkdir(exist_ok=True)
        program.touch(mode=0o755)
        assert local.find_redis_server() == str(program)


@pytest.mark.parametrize("nodes", [0, -1, 1.5, "2", True])
def test_a_wrong_number_of_nodes_is_refused(nodes):
    with pytest.raises(ConfigError, match="nodes must be a whole number"):
        kvcluster.local(nodes=nodes)
