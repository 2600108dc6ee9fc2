"""Redis Cluster and Sentinel: nodes that come, go and hang, and those that need credentials."""

import contextlib
import socket
import subprocess
import uuid

import pytest
from redis.crc import key_slot

from benchmarks.redis_servers import Server
from kvcluster.errors import UnavailableError
from kvcluster.index.opening import open_index, require_index
from kvcluster.index.redis import server as redis_server
from kvcluster.index.redis.names import membership_key
from kvcluster.index.redis.server import RedisServer
from tests.builders import eventually
from tests.index.listing import LONG_S, Lister, chain, holders
from tests.redis_process import free_port


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def tell(node, *arguments):
    return node.client.execute_command("CLUSTER", *arguments)


def empty_node(stack, folder, *lines):
    node = Server(stack, folder, "cluster-enabled yes", f"cluster-port {free_port()}", *lines)
    return node.wait()


def take_all_slots(node):
    tell(node, "ADDSLOTSRANGE", 0, 16383)
    eventually(lambda: b"cluster_state:ok" in tell(node, "INFO"))


def two_nodes(stack, folder):
    """The second has no slots, as one that has just been added."""
    full, empty = empty_node(stack, folder), empty_node(stack, folder)
    tell(full, "MEET", "127.0.0.1", empty.port, *empty.client.config_get("cluster-port").values())
    take_all_slots(full)
    eventually(lambda: b"cluster_state:ok" in tell(empty, "INFO"))
    return full, empty


def test_a_primary_that_hangs_stops_no_heartbeat_to_another(redis_cluster, stack, monkeypatch):
    monkeypatch.setattr(redis_server, "_REST_S", LONG_S)
    index = open_index(redis_cluster.url, name := uuid.uuid4().hex, 0.5)
    stack.callback(index.close)
    a, records = Lister(index), membership_key(name, "records")
    hung = next(e.client for e in redis_cluster.primaries if not e.client.keys(records))
    hung.client_pause(60_000, all=False)
    stack.callback(hung.client_unpause)
    with pytest.raises(UnavailableError, match="Timeout"):
        a.publish(chain(("p", 100 * 64)))
    assert index.membership.heartbeat(a.record, LONG_S)


@pytest.mark.slow
def test_a_slot_moves_to_a_node_that_had_none(stack, tmp_path):
    full, empty = two_nodes(stack, tmp_path)
    server = stack.enter_context(contextlib.closing(RedisServer(f"redis://{full.address}", 10)))
    server.run([("SET", b"{a}old", 1)])
    tell(empty, "SETSLOT", key_slot(b"a"), "IMPORTING", tell(full, "MYID"))
    tell(full, "SETSLOT", key_slot(b"a"), "MIGRATING", tell(empty, "MYID"))
    assert server.run([("INCR", b"{a}new"), ("INCR", b"{a}old"), ("INCR", b"{a}new")]) == [1, 2, 2]
    hasty = stack.enter_context(contextlib.closing(RedisServer(f"redis://{full.address}", 1)))
    with pytest.raises(UnavailableError, match="rehashing"):
        hasty.run([("MGET", b"{a}new", b"{a}old")])
    full.client.migrate("127.0.0.1", empty.port, [b"{a}old"], 0, 10_000)
    for node in empty, full:
        tell(node, "SETSLOT", key_slot(b"a"), "NODE", tell(empty, "MYID"))
    assert server.run([("MGET", b"{a}new", b"{a}old")]) == [[b"2", b"2"]]


@pytest.mark.slow
def test_a_cluster_whose_nodes_have_all_moved_is_found_by_its_address(stack, tmp_path):
    full, named = two_nodes(stack, tmp_path)
    server = stack.enter_context(contextlib.closing(RedisServer(f"redis://{named.address}", 10)))
    server.run([("SET", b"key", 1)])
    full.kill()
    tell(named, "RESET", "HARD")
    take_all_slots(named)

    def counted():
        with contextlib.suppress(UnavailableError):
            return server.run([("INCR", b"key")])

    assert eventually(counted) == [1]


def test_sentinels_that_are_down_are_reported_in_a_short_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=f"{host}. Connection refused") as error:
            require_index(f"redis+sentinel://:hunter2@{host}/x?sentinel_password=hunter2", 10)
    assert "hunter2" not in str(error.value)
    assert len(str(error.value)) < 300


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cluster", "sentinel"])
def test_tls_and_users(kind, stack, tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = [f"tls-{each}-file {certificate}" for each in ("cert", "ca-cert")]
    tls += f"tls-key-file {key}", "tls-auth-clients no", "tls-replication yes", "tls-cluster yes"
    user = "user cache on >s@cret ~kvcluster:* +@all -@dangerous"
    if kind == "cluster":
        take_all_slots(primary := empty_node(stack, tmp_path, *tls, f"tls-port {port}", user))
        servers, url = [primary], f"rediss://cache:s%40cret@127.0.0.1:{port}?"
    else:
        watcher = "user watcher on >other ~* &* +@all"
        primary = Server(stack, tmp_path, *tls, f"tls-port {port}", user, watcher).wait()
        lines = [f"sentinel monitor index 127.0.0.1 {port} 1", "sentinel auth-user index watcher"]
        lines += "sentinel auth-pass index other", watcher, f"tls-port {(port := free_port())}"
        servers = [primary, Server(stack, tmp_path, *tls, *lines).wait()]
        url = f"rediss+sentinel://cache:s%40cret@127.0.0.1:{port}/index/1"
        url += "?sentinel_username=watcher&sentinel_password=other&"
    for each in servers:
        each.client.execute_command("ACL", "SETUSER", "default", "off")
    with pytest.raises(UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
        require_index(url, 10)
    require_index(url := f"{url}ssl_ca_certs={certificate}", 10)
    index = stack.enter_context(contextlib.closing(open_index(url, "name", 10)))
    (a := Lister(index)).publish(hashes := chain(("p", 1)))
    assert holders(index, hashes) == [{a.entry()}]
    for secret in [each for each in ("s%40cret", "other") if each in url]:
        with pytest.raises(UnavailableError, match="invalid username-password") as error:
            require_index(url.replace(secret, "hunter2"), 10)
        assert "hunter2" not in str(error.value)
