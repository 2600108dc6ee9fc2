"""The limits that docs/faults.md states."""

import contextlib
import socket
import threading
import uuid

import numpy as np
import pytest

from kvcluster import Embeddings, Media, Request
from kvcluster.config.files import MAX_CONFIG_BYTES, load_config
from kvcluster.errors import ConfigError, UnavailableError
from kvcluster.keys import limits
from kvcluster.rpc import calls, sockets
from kvcluster.transport.tcp import server as tcp
from tests.builders import TINY_PAGE_BYTES, eventually, fresh_request, random_kv
from tests.in_process import InProcessCluster
from tests.rpc.test_calls import Api, Target
from tests.transport.tcp_pair import TcpPair

ITEM = Media("a", [(0, 1)])
LONG_TEXT = "x" * (limits.MAX_TEXT_LENGTH + 1)


@pytest.fixture(scope="module")
def shards(redis_server):
    with InProcessCluster(redis_server.url, 1, 6 * TINY_PAGE_BYTES) as running:
        yield running


@pytest.mark.parametrize(
    "fields",
    [
        {"tokens": range(1 << 40)},
        {"tokens": np.broadcast_to(1, limits.MAX_TOKENS + 1)},
        {"media": [ITEM] * (limits.MAX_MEDIA_ITEMS + 1)},
        {"media": [Media("a", [(0, 1)] * 1024)] * (limits.MAX_MEDIA_RUNS // 1024) + [ITEM]},
        {"media": [Media(LONG_TEXT, [(0, 1)])]},
        {"embeddings": [Embeddings(np.broadcast_to(1.0, (1 << 31, 4096)))]},
        {"salt": LONG_TEXT},
        {"lora": LONG_TEXT},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_request_past_a_limit_is_a_counted_miss(shards, fields):
    request = Request(**{"tokens": [1] * 17} | fields)
    with shards.attach("a") as a:
        assert (a.save(request, a.empty_kv(16)), a.load(request, a.empty_kv(16))) == (0, 0)
        assert a.stats()["uncacheable.limit"] == 2
        assert "exceed the limit of" in shards.lookup(request).reason


def test_huge_labels_are_refused(shards):
    with pytest.raises(ConfigError, match=r"labels .* over the limit of 1,048,576"):
        shards.attach("a", labels={"note": "x" * (1 << 20)})


def test_a_save_that_finds_the_pool_leased_is_dropped_and_counted(shards):
    with shards.attach("a") as a:
        request = fresh_request(65)
        a.save(request, random_kv(a, 64))
        with a.hold(request):
            assert a.save(fresh_request(48), random_kv(a, 48)) == 0
        assert a.stats()["dropped_tokens"] == 48


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * (MAX_CONFIG_BYTES + 1), "over 64 KiB"),
        (LAUGHS + "pool: {size: *a60}", "more than 10,000 values"),
        ("pool: &pool {<<: *pool}", "more than 10,000 values"),
    ],
    ids=["long", "doubling aliases", "endless alias"],
)
def test_a_config_past_a_limit_is_refused(tmp_path, text, cause):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load_config(tmp_path / "config.yaml")


@pytest.fixture
def served(stack):
    name, target = uuid.uuid4().hex, Target()
    stack.callback(calls.serve(name, Api, target).close)
    stack.callback(target.resume.set)
    return name, stack.enter_context(contextlib.closing(calls.Channel(name))).bind(Api, 60)


def test_a_frame_past_the_limit_is_not_sent(served):
    _, api = served
    with pytest.raises(UnavailableError, match="exceeds the limit of 67108864"):
        api.echo((1, bytes(calls.MAX_FRAME_BYTES)))
    assert api.echo((1, b"")) == (1, b"")


def test_a_server_with_all_its_connections_refuses_more_at_once(served, monkeypatch):
    name, api = served
    monkeypatch.setattr(sockets, "MAX_CONNECTIONS", 1)
    with (
        sockets.connect_local(name, 10),
        pytest.raises(UnavailableError, match=r"Connection|Broken"),
    ):
        api.echo((1, b""))

    def answers():
        with contextlib.suppress(UnavailableError):
            return api.echo((1, b""))

    eventually(answers)


def test_a_crowd_of_stalled_connections_is_bounded_and_stops_no_pull(stack, monkeypatch):
    monkeypatch.setattr(tcp, "_REQUEST_TIMEOUT_S", 600)
    pair, num_threads = TcpPair(stack), threading.active_count()
    for _ in range(3 * tcp.MAX_STRANGERS):
        stack.enter_context(socket.create_connection(pair.server.address)).sendall(b"KV")
    pair.read()
    assert pair.arrived()
    eventually(lambda: threading.active_count() <= num_threads + tcp.MAX_STRANGERS)
