"""Whatever a reader is fed, it gives a result or one clear line."""

import contextlib
import itertools
import json
import socket
import struct
import uuid

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from kvcluster import Media, Request
from kvcluster.cli import keys as keys_command
from kvcluster.config.files import load_config
from kvcluster.config.schema import Config
from kvcluster.errors import ConfigError, KVClusterError, RequestHashError
from kvcluster.keys.hasher import BlockHasher
from kvcluster.replay.trace import read_trace
from kvcluster.rpc.calls import Channel, serve
from kvcluster.rpc.sockets import connect_local, serve_local
from kvcluster.transport.tcp.stream import request_for
from tests.builders import TINY_CONFIG
from tests.keys.vectors import NAMESPACE
from tests.rpc.test_calls import Api, Target
from tests.transport.tcp_pair import TICKET, TcpPair, request

# Each example overwrites its file, or reads all of the captured output.
fuzz = settings(max_examples=80, suppress_health_check=list(HealthCheck))

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 2000),
    st.integers(-(2**63), 2**63),
    st.floats(),
    st.text(max_size=8),
)


def nests(*names):
    keys = st.sampled_from(names) | st.text(max_size=3)
    return st.recursive(
        SCALARS,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=8,
    )


def damaged(files):
    """The file, or any bytes, or the file with any bytes in place of a part."""
    cuts = st.tuples(files, st.integers(0, 60), st.integers(0, 4), st.binary(max_size=4))
    spliced = cuts.map(lambda cut: cut[0][: cut[1]] + cut[3] + cut[0][cut[1] + cut[2] :])
    return files | spliced | st.binary(max_size=40)


def json_lines(values):
    lines = st.lists(values.map(json.dumps), min_size=1, max_size=3)
    return damaged(lines.map(lambda each: "\n".join(each).encode()))


def assert_clear(message):
    assert message.isprintable()
    assert 0 < len(message) < 5000


SECTIONS = [field.default for field in Config.model_fields.values()]
INNER_KEYS = [key for each in SECTIONS for key in getattr(type(each), "model_fields", ())]
CONFIGS = st.dictionaries(
    st.sampled_from(list(Config.model_fields)) | st.text(max_size=3), nests(*INNER_KEYS), max_size=3
)
TAGS = ["bool", "int", "float", "timestamp", "binary", "set", "omap", "map", "seq", "python/name:x"]
TAGGED = st.builds(
    "name: !!{} {}".format, st.sampled_from(TAGS), st.sampled_from(["x", "''", "[a]", "{a: b}"])
)


@fuzz
@given(damaged((CONFIGS.map(yaml.safe_dump) | TAGGED).map(str.encode)))
@example(b"name: !!timestamp x")
@example(b'"a\\nb": 1')
@example(b"- " * 2000)
def test_config_files(tmp_path, content):
    (tmp_path / "config.yaml").write_bytes(content)
    try:
        config = load_config(tmp_path / "config.yaml")
    except ConfigError as error:
        assert_clear(str(error))
        assert "config.yaml" in str(error)  # noqa: PT017
    else:
        assert load_config(config.model_dump()) == config


TOKENS = st.lists(st.integers(0, 1001), max_size=20) | nests("tokens")
RUNS = st.lists(st.lists(st.integers(-1, 9), min_size=2, max_size=2), max_size=2) | nests("runs")
ITEMS = st.lists(st.fixed_dictionaries({"id": SCALARS, "runs": RUNS}), max_size=2)
OPTIONS = {"media": ITEMS, "lora": SCALARS, "salt": SCALARS}
REQUESTS = st.fixed_dictionaries({"tokens": TOKENS}, optional=OPTIONS)


@fuzz
@given(REQUESTS)
def test_requests(fields):
    media = [Media(**each) for each in fields.get("media", ())]
    try:
        hashes = BlockHasher(NAMESPACE).hash(Request(**fields | {"media": media}))
    except RequestHashError as error:
        assert_clear(str(error))
    else:
        assert hashes.num_tokens == len(fields["tokens"])


@fuzz
@given(json_lines(REQUESTS | nests("tokens", *OPTIONS)))
@example(b"[" * 100_000)
@example(b"\xff\xfe\0\0\xff\xff\xff\xff")
def test_request_files(tmp_path, capsys, content):
    (tmp_path / "model.json").write_text(json.dumps(TINY_CONFIG))
    (tmp_path / "requests").write_bytes(content)
    keys_command.run(str(tmp_path / "model.json"), tmp_path / "requests")
    for answer in map(json.loads, capsys.readouterr().out.splitlines()):
        if "keys" not in answer:
            assert_clear(answer["error"])


ROWS = st.fixed_dictionaries(
    {
        "timestamp": st.integers(0, 9) | SCALARS,
        "input_length": st.integers(1, 9) | SCALARS,
        "hash_ids": st.lists(st.integers(0, 2), max_size=3) | nests("id"),
    }
)


@fuzz
@given(json_lines(ROWS | nests("timestamp", "input_length", "hash_ids")))
@example(b"[" * 100_000)
@example(b'{"timestamp": 0, "input_length": 1%s, "hash_ids": []}' % (b"0" * 400))
@example(b'{"timestamp": 0, "input_length": 9, "hash_ids": [1, "1", 2]}')
def test_traces(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    try:
        trace = read_trace(tmp_path / "trace", 4)
    except ConfigError as error:
        assert_clear(str(error))
    else:
        times = [each.at_s for each in trace.arrivals]
        assert [0, *times[1:]] == sorted(times)
        assert all(4 * len(each.blocks) <= each.num_tokens for each in trace.arrivals)


def reply_to(sock, data):
    with sock, contextlib.suppress(OSError):  # a server that has read enough resets it
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        return b"".join(iter(lambda: sock.recv(1 << 16), b""))
    return b""


def asks_for_granted_pages(data):
    ranges = (pages for count in (1, 2, 3) for pages in itertools.permutations(range(3), count))
    return data.startswith(tuple(request_for(TICKET, pages) for pages in ranges))


@fuzz
@given(damaged(st.integers(0, 5).map(request)))
def test_the_transfer_port_serves_only_a_ticket(data):
    with contextlib.ExitStack() as stack:
        pair = TcpPair(stack)
        reply = reply_to(socket.create_connection(pair.server.address), data)
        if asks_for_granted_pages(data):
            assert reply.startswith(b"\1")
        else:
            assert reply in (b"", b"\0")
            pair.read()
            assert pair.arrived()


@fuzz
@given(st.integers(0, 60), st.integers(0, 60), st.binary(max_size=60))
def test_a_pull_is_exact_or_fails_whatever_the_owner_sends(start, length, noise):
    def relay(reader, reply):
        reply[start : start + length] = noise
        reader.sendall(reply)

    with contextlib.ExitStack() as stack:
        pair = TcpPair(stack, page_bytes=8)
        try:
            pair.read(pair.proxy(relay))
        except KVClusterError as error:
            assert_clear(str(error))
        else:
            assert pair.arrived()


def frame(message):
    body = msgpack.encode(message)
    return struct.pack("<I", len(body)) + body


NAMES = st.sampled_from(["", "echo", "refuse", "PoolError", "one_line", "__class__"])
FRAMES = damaged(st.tuples(NAMES, nests("pair")).map(frame))


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@fuzz
@given(FRAMES)
def test_a_local_server_outlives_any_frame(name, data):
    with (
        contextlib.closing(serve(name, Api, Target())),
        contextlib.closing(Channel(name)) as channel,
    ):
        if reply := reply_to(connect_local(name, 10), data):
            error_class, message = msgpack.decode(reply[4:])
            assert error_class in ("MismatchError", "PoolError")
            assert_clear(message)
        assert channel.bind(Api, 10).echo((1, b"")) == (1, b"")


@fuzz
@given(FRAMES)
def test_any_reply_to_a_local_call_is_one_of_our_errors(name, data):
    server = serve_local(name, lambda sock: (sock.recv(100), sock.sendall(data)))
    with contextlib.closing(server), pytest.raises(KVClusterError):
        Channel(name).bind(Api, 10).echo((1, b""))
