import json
import uuid

import pytest

from kvcluster.errors import ConfigError, MismatchError, UnavailableError
from kvcluster.index.opening import require_index
from kvcluster.index.redis_index import RedisIndex
from kvcluster.index.redis_server import RedisServer
from tests.index.test_contract import LONG_S, entries, publish, shard, sweep
from tests.redis_process import RedisProcess, free_port


def new_index(server):
    name = uuid.uuid4().hex
    return name, RedisIndex(RedisServer(server.url, 10), name)


def test_deployments_share_a_redis_and_leave_no_keys(redis_server):
    (name, ours), (_, theirs) = new_index(redis_server), new_index(redis_server)
    a = shard()
    ours.heartbeat(a, LONG_S)
    publish(ours, a, 1, [1])
    assert (theirs.registry().shards, entries(theirs, 1)) == ([], [set()])
    assert redis_server.client.keys(f"*{name}*")
    ours.withdraw(a.name, a.incarnation)
    sweep(ours)
    ours.forget()
    assert redis_server.client.keys(f"*{name}*") == []


def test_a_record_of_another_protocol_is_refused_by_name(redis_server):
    name, index = new_index(redis_server)
    index.heartbeat(shard(), LONG_S)
    redis_server.client.hset(
        f"kvcluster:1:{name}:records", shard().name, json.dumps({"protocol": 99})
    )
    with pytest.raises(MismatchError, match="protocol is 99"):
        index.registry()


def test_a_wrong_password_is_not_shown(tmp_path):
    with RedisProcess(tmp_path, "--requirepass", "right") as server:
        require_index(server.url.replace("//", "//:right@"), 10)
        with pytest.raises(UnavailableError, match="password") as error:
            require_index(server.url.replace("//", "//:hunter2@"), 10)
    assert "hunter2" not in str(error.value)


def test_redis_cluster_is_refused(tmp_path):
    options = ("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    with RedisProcess(tmp_path, *options) as server, pytest.raises(ConfigError, match="Cluster"):
        require_index(server.url, 10)
