import contextlib
import dataclasses
import json
import socket
import time
import uuid

import pytest

import kvcluster
from benchmarks.redis_servers import Watched
from kvcluster.config.schema import checked_index_url
from kvcluster.errors import ConfigError, KVClusterError, MismatchError, UnavailableError
from kvcluster.index.directory import Directory, beside, every_shard
from kvcluster.index.interface import Write
from kvcluster.index.opening import open_index, require_index
from kvcluster.index.redis.membership import live_deployments
from kvcluster.index.redis.server import RedisServer
from tests.index.listing import LONG_S, Lister, chain, holders, shard
from tests.index.test_contract import STATS
from tests.redis_process import RedisProcess


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stack:

        def opened(url, name=None):
            index = open_index(url, name or uuid.uuid4().hex, 10)
            return stack.enter_context(contextlib.closing(index))

        yield opened


def test_deployments_share_a_redis_and_leave_no_keys(redis_server, opened):
    ours, theirs = opened(redis_server.url, name := uuid.uuid4().hex), opened(redis_server.url)
    Lister(ours).publish(hashes := chain(("p", 1)))
    assert (theirs.membership.changes(b"").shards, holders(theirs, hashes)) == ([], [set()])
    keys = redis_server.client.keys(f"*{name}*")
    assert keys
    assert all(0 < redis_server.client.ttl(key) <= 3600 for key in keys)
    ours.membership.forget()
    ours.blocks.forget()
    assert redis_server.client.keys(f"*{name}*") == []


def test_a_reader_is_sent_only_the_shards_that_have_changed(redis_server, opened):
    membership, shards = opened(redis_server.url).membership, list(map(shard, range(50)))
    for each in shards:
        membership.join(each, LONG_S)
    whole = membership.changes(b"")
    membership.heartbeat(changed := dataclasses.replace(shards[7], pid=2), LONG_S)
    membership.withdraw(shards[9].name, shards[9].incarnation)
    news = membership.changes(whole.epoch)
    assert (whole.is_whole, len(whole.shards), news.is_whole) == (True, 50, False)
    assert (news.shards, news.gone) == ([changed], [shards[9].name])
    assert membership.changes(b"1-0").is_whole


def test_only_watched_stats_are_read_and_only_when_they_are_due(redis_server, opened):
    index, now = opened(redis_server.url), [0.0]
    index.membership.join(a := dataclasses.replace(shard(), stats=STATS), LONG_S)
    directory = Directory(index, lambda: now[0])
    directory.watch(beside(b"another"))
    assert directory.members().shards[a.incarnation].stats is None
    directory.watch(every_shard)
    assert directory.members().shards[a.incarnation].stats == STATS
    later = dataclasses.replace(STATS, pages=1)
    index.membership.heartbeat(dataclasses.replace(a, stats=later), LONG_S)
    assert directory.current().shards[a.incarnation].stats == STATS
    now[0] += LONG_S
    assert directory.members().shards[a.incarnation].stats == later


def test_a_record_of_another_protocol_is_refused_by_name(redis_server, opened):
    index = opened(redis_server.url, name := uuid.uuid4().hex)
    index.membership.join(shard(), LONG_S)
    records = f"kvcluster:2:{{{name}}}:records"
    redis_server.client.hset(records, shard().name, json.dumps({"protocol": 99}))
    with pytest.raises(MismatchError, match="protocol is 99"):
        index.membership.changes(b"")
    index.membership.forget()


@pytest.mark.parametrize("name", [None, "old"])
def test_a_deployment_of_the_first_release_is_reported(tmp_path, name):
    with RedisProcess(tmp_path) as server:
        server.client.sadd("kvcluster:1:deployments", "old")
        with pytest.raises(KVClusterError, match="an earlier release deployed old there"):
            kvcluster.connect(name, redis_url=server.url)


def test_a_wrong_password_is_not_shown(tmp_path):
    with RedisProcess(tmp_path, "--requirepass", "right") as server:
        require_index(server.url.replace("//", "//:right@"), 10)
        with pytest.raises(UnavailableError, match="password") as error:
            require_index(server.url.replace("//", "//:hunter2@"), 10)
    assert "hunter2" not in str(error.value)


def test_a_user_without_dangerous_commands_will_do(tmp_path, opened):
    with RedisProcess(tmp_path) as server:
        rules = "on", ">secret", "~kvcluster:*", "+@all", "-@dangerous"
        server.client.execute_command("ACL", "SETUSER", "cache", *rules)
        require_index(url := server.url.replace("//", "//cache:secret@"), 10)
        (a := Lister(index := opened(url))).publish(hashes := chain(("p", 1)))
        assert holders(index, hashes) == [{a.entry()}]


def test_a_user_that_may_only_read_can_look_up(tmp_path, opened):
    with RedisProcess(tmp_path) as server:
        rules = "on", ">secret", "%R~kvcluster:*", "+@read", "+time", "+eval_ro", "+evalsha_ro"
        server.client.execute_command("ACL", "SETUSER", "scheduler", *rules)
        (a := Lister(opened(server.url, "name"))).publish(hashes := chain(("p", 1)))
        require_index(url := server.url.replace("//", "//scheduler:secret@"), 10)
        assert holders(opened(url, "name"), hashes) == [{a.entry()}]
        with kvcluster.connect(redis_url=url) as scheduler:
            assert list(scheduler._directory.refresh().shards) == [a.record.incarnation]


@pytest.mark.parametrize(
    "url",
    ["redis:///0?host=127.0.0.1&port={}", "127.0.0.1:{}?protocol=2&decode_responses=True"],
)
def test_unusual_addresses(redis_server, opened, url):
    a = Lister(index := opened(checked_index_url(url.format(redis_server.port))))
    a.publish(hashes := chain(("p", 1)))
    assert holders(index, hashes) == [{a.entry()}]


def test_a_cluster_spreads_the_runs_and_shows_what_any_primary_loses(redis_cluster, opened):
    index = opened(redis_cluster.url, name := uuid.uuid4().hex)
    a, hashes = Lister(index), chain(("p", 300 * 64))
    a.publish(hashes)
    for primary in redis_cluster.primaries:
        assert len(primary.client.keys(f"*{name}:blocks:*")) > 50
    with contextlib.closing(RedisServer(redis_cluster.url, 10)) as server:
        assert name in live_deployments(server)
    for number, primary in enumerate(redis_cluster.primaries):
        (b := Lister(index, 1 + number)).publish(hashes)
        assert index.blocks.is_intact(b.writer)
        for key in primary.client.keys(f"*{name}:blocks:*"):
            primary.client.unlink(key)
        assert not index.blocks.is_intact(b.writer)


def test_a_write_that_failed_may_have_counted_but_a_lost_one_shows(tmp_path, opened):
    with RedisProcess(tmp_path) as server:
        blocks, writes = opened(server.url).blocks, [Write(b"key", b"field", b"")]
        assert blocks.write(b"writer", writes)
        server.client.save()
        server.client.config_set("maxmemory", 1)
        with pytest.raises(UnavailableError, match="maxmemory"):
            blocks.write(b"writer", writes)
        assert blocks.write(b"writer", [Write(b"key", b"field", None)])
        server.client.config_set("maxmemory", 0)
        assert blocks.write(b"writer", writes)
        server.stop()
        server.start()
        assert not blocks.write(b"writer", writes)


def test_any_of_a_clusters_hosts_may_be_down(redis_cluster, opened):
    with contextlib.closing(socket.socket()) as closed:
        closed.bind(("127.0.0.1", 0))
        hosts = f"127.0.0.1:{closed.getsockname()[1]},{redis_cluster.primaries[1].address}"
        a = Lister(index := opened(checked_index_url(hosts)))
        assert list(Directory(index, time.monotonic).current().shards) == [a.record.incarnation]


def test_a_cluster_has_only_database_0(redis_cluster):
    with pytest.raises(KVClusterError, match=r"database 0|SELECT|DB index"):
        require_index(f"{redis_cluster.url}/1", 10)


@pytest.mark.slow
def test_a_sentinels_address_without_its_scheme_is_told_so(tmp_path):
    with contextlib.ExitStack() as stack:
        url = Watched(stack, tmp_path).url
        require_index(url, 10)
        with pytest.raises(ConfigError, match="is a Sentinel; write redis"):
            require_index(url.replace("+sentinel", "").removesuffix("/index"), 10)
        with pytest.raises(UnavailableError, match="No master found for 'other'"):
            require_index(url.replace("/index", "/other"), 10)
