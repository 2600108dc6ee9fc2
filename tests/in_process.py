"""Real shards, sockets and Redis in the test's own process, with direct calls in place of Ray's.

A test can then reach into a shard, and act at an exact point of a race.
"""

import contextlib
import uuid
from functools import partial
from types import SimpleNamespace

from kvcluster.background import Loop
from kvcluster.client.cluster import Cluster
from kvcluster.config.files import load_config
from kvcluster.deploy.resolving import resolve_geometry
from kvcluster.errors import UnavailableError
from kvcluster.protocol.peer import PeerApi
from kvcluster.protocol.records import Placement
from kvcluster.rpc.calls import proxy
from kvcluster.shard.shard import Shard
from kvcluster.store.disk.roll_call import RollCall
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
        disk=None,
        **settings,
    ):
        """`nodes` is a count or a list of numbers. `disk` has more of the config's `pool`."""
        model = model or tiny_model()
        self.config = load_config(
            {
                "name": uuid.uuid4().hex,
                "redis_url": redis_url,
                "pool": {"size": pool_bytes, "host_size": host_bytes} | (disk or {}),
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
        self._roll_call, self._has_heard_all = RollCall(), False
        self._supervising = Loop("roll-call", self._call_the_roll, 0.02)
        for node in range(nodes) if isinstance(nodes, int) else nodes:
            self.start(node)
        if disk:
            self._supervising.start()
            self.settle()

    def start(self, node, fences=None):
        placement = Placement(
            node=node,
            node_id=f"{0 if self._one_node else node:08x}",
            slot=0,
            gpu=None,
            is_local=True,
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

    def settle(self):
        """Waits until every disk has opened, and has written and published all that it can."""

        def is_done(shard):
            stats = shard.disk.stats()
            is_busy = stats.state == "scanning" or (stats.state == "ready" and stats.queued_pages)
            return not (shard.disk.keeper.is_settling or is_busy)

        eventually(lambda: all(map(is_done, self.shards.values())))
        for shard in self.shards.values():
            shard.publisher.sync(wait=True, record_changed=True)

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
        num_pages = sum(each.invalidate(selector, token, 60) for each in shards)
        news = self._roll_call.announce(selector)
        self.recorded = [each.disk.keeper.record(news, 60) for each in shards if each.disk]
        return num_pages + sum(each.invalidate(selector, token, 0) for each in shards)

    def _call_the_roll(self):
        keepers = {str(node): shard.disk.keeper for node, shard in list(self.shards.items())}
        notices = self._roll_call.notices(keepers, admits=self._has_heard_all)
        self._has_heard_all |= all(each.state != "opening" for each in keepers.values())
        for name, keeper in keepers.items():
            if report := keeper.answer(notices.get(name)):
                self._roll_call.hear(name, report)

    def _stop_all(self):
        self._supervising.close()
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
