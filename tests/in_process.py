"""Real shards, sockets and Redis in the test's own process, with direct calls in place of Ray's.

A test can then reach into a shard, and act at an exact point of a race.
"""

import contextlib
import uuid
from functools import partial
from types import SimpleNamespace

from kvcluster.client.cluster import Cluster
from kvcluster.config.files import load_config
from kvcluster.deploy.resolving import resolve_geometry
from kvcluster.errors import UnavailableError
from kvcluster.protocol.peer import PeerApi
from kvcluster.protocol.records import Placement
from kvcluster.rpc.calls import proxy
from kvcluster.shard.shard import Shard
from tests.builders import TINY_PAGE_BYTES, eventually, tiny_model
from tests.store.invariants import check_store


class InProcessCluster(Cluster):
    def __init__(
        self,
        redis_url,
        nodes=2,
        pool_bytes=1 << 20,
        model=None,
        timeouts=None,
        host_bytes=None,
        one_node=False,
        cache=None,
        **settings,
    ):
        model = model or tiny_model()
        self.config = load_config(
            {
                "name": uuid.uuid4().hex,
                "redis_url": redis_url,
                "pool": {"size": pool_bytes, "host_size": host_bytes},
                # A busy test machine must not look like an outage.
                "timeouts": {"index_s": 5, "call_s": 10, "heartbeat_s": 0.25} | (timeouts or {}),
                # So that a test can push pages out of the cluster by filling one shard.
                "cache": {"spill": False} | (cache or {}),
                **settings,
            }
        )
        super().__init__(
            self.config.name,
            redis_url,
            self.config.timeouts.index_s,
            SimpleNamespace(invalidate=self._invalidate_all),
            model,
            self._stop_all,
        )
        self.geometry = resolve_geometry(self.config, model)
        self.before_peer_call = lambda method, *arguments: None
        self.shards = {}
        self._one_node = one_node
        for node in range(nodes):
            self.start(node)

    def start(self, node, fences=None):
        placement = Placement(
            node=node, node_id=f"{0 if self._one_node else node:08x}", slot=0, gpu=None
        )
        shard = Shard(
            self.config,
            placement,
            "127.0.0.1",
            "",
            self._find_peer,
            fences,
        )
        self.shards[node] = shard
        shard.adopt(self.geometry)
        eventually(lambda: shard.publisher.failure is None)

    def stop(self, node):
        shard = self.shards.pop(node)
        with shard.contents as store:
            check_store(store)
        shard.close()

    def leases(self, node):
        with self.shards[node].contents as store:
            return store.num_leases

    def tiers(self, node):
        """Each tier's `TierUse`."""
        with self.shards[node].contents as store:
            return store.use()

    def counters(self, node):
        return self.shards[node].describe().stats.counters

    def _find_peer(self, record, deadline):
        return proxy(PeerApi, partial(self._call, record.placement.node))

    def _call(self, node, method, *arguments):
        if method != "gossip":  # every heartbeat brings some, at no exact point
            self.before_peer_call(method, *arguments)
        if node not in self.shards:
            raise UnavailableError("the actor is dead")
        return getattr(self.shards[node].peer_api, method)(*arguments)

    def _invalidate_all(self, selector):
        shards, token = self.shards.values(), uuid.uuid4().bytes
        return sum(
            each.invalidate(selector, token, hold_s) for hold_s in (60, 0) for each in shards
        )

    def _stop_all(self):
        for node in list(self.shards):
            self.stop(node)


@contextlib.contextmanager
def starting(redis_url):
    """For a fixture: a function that starts clusters, all of which stop with the block."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(InProcessCluster(redis_url, **options))


def room_for(num_pages):
    """A pool size for `tiny_model`, with the sink and the padding."""
    return (num_pages + 2) * TINY_PAGE_BYTES
