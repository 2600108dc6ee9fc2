import contextlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from benchmarks.redis_servers import Clustered, Watched
from kvcluster.errors import KVClusterError, UnavailableError
from kvcluster.index.opening import open_index, redis_index, serve_index
from kvcluster.index.redis.server import RedisServer
from tests.builders import eventually

_SLOW = ("cluster_after_failover", "sentinel_after_failover")


def failed_over(servers):
    """Returns a connection that was made before the failover, once it works again."""
    server = RedisServer(servers.url, 10)
    commands = [("SET", b"key-%d" % number, 1) for number in range(32)]
    server.run(commands)
    servers.fail_over()

    def takes_writes():
        with contextlib.suppress(UnavailableError):
            return server.run(commands)

    eventually(takes_writes)
    return server


@pytest.fixture(scope="session")
def redis_cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        try:
            servers = Clustered(stack, tmp_path_factory.mktemp("cluster"))
        except (KVClusterError, redis.RedisError):  # one of six free ports can be taken meanwhile
            stack.close()
            servers = Clustered(stack, tmp_path_factory.mktemp("cluster"))
        yield servers


@pytest.fixture(scope="session")
def cluster_after_failover(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield failed_over(Clustered(stack, tmp_path_factory.mktemp("cluster"), has_replica=True))


@pytest.fixture(scope="session")
def sentinel_after_failover(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield failed_over(Watched(stack, tmp_path_factory.mktemp("sentinel")))


@contextlib.contextmanager
def resharding(servers):
    """All the while, the slots that have keys move from primary to primary."""
    done = threading.Event()

    def reshard():
        while not done.wait(0.002):
            servers.reshard(2)

    for each in servers.primaries:
        each.client.flushall()
    with ThreadPoolExecutor(1) as threads:
        moving = threads.submit(reshard)
        try:
            yield
        finally:
            done.set()
    moving.result()


@pytest.fixture(
    params=[
        "redis",
        "memory",
        "resharding",
        *(pytest.param(e, marks=pytest.mark.slow) for e in _SLOW),
    ]
)
def index(request, redis_server):
    name, kind = uuid.uuid4().hex, request.param
    if kind in _SLOW:
        yield redis_index(request.getfixturevalue(kind), name)
        return
    with contextlib.ExitStack() as stack:
        url = redis_server.url
        if kind == "memory":
            url = f"memory://{name}"
            for each in serve_index(name):
                stack.callback(each.close)
        elif kind == "resharding":
            url = (servers := request.getfixturevalue("redis_cluster")).url
            stack.enter_context(resharding(servers))
        yield stack.enter_context(contextlib.closing(open_index(url, name, 10)))
