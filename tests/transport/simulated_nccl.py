"""Shards over a fabric with NCCL's dangers.

Operations have no tags and match in the order posted, neither end finishes until both have
posted, and a join blocks until the peer joins too.
"""

import os
import threading
import time
from collections import defaultdict

from xxhash import xxh3_64_intdigest

from kvcluster.copy.kernels import key_seed
from kvcluster.errors import TransferError, UnavailableError
from kvcluster.memory.extents import Extent
from kvcluster.metrics.counters import Counters
from kvcluster.transport.nccl.links import NcclLinks, Patience
from tests.builders import eventually

PAGE = 64
PAGES = 16


def extents(slots):
    return [Extent(slot * PAGE, PAGE) for slot in slots]


class World:
    def __init__(self):
        self.changed = threading.Condition()
        self.joining = defaultdict(dict)
        self.shards = []
        self.misuses = []
        self.stalled = self.corrupting = False
        self.ended = threading.Event()

    def shard(self, max_links=4, **patience):
        patience = Patience(**{"claim_wait_s": 30, "claim_ttl_s": 30, "rejoin_s": 0.01} | patience)
        self.shards.append(Shard(self, bytes([len(self.shards)]), max_links, patience))
        return self.shards[-1]

    def end(self):
        with self.changed:
            self.ended.set()
            self.changed.notify_all()
        for shard in self.shards:
            shard.links.close()


class End:
    """A communicator."""

    def __init__(self, device, ends, rank):
        self.device, self.world = device, device.world
        self.other = lambda: ends[1 - rank]
        self.posted = []
        self.aborted = False

    def post(self, pieces, sending):
        with self.world.changed:
            self.device.used()
            if self.aborted or any(end.posted for end in self.device.ends):
                self.world.misuses.append("posted on an aborted link, or beside another transfer")
            self.posted += [(sending, piece) for piece in pieces]
            self.device.posts.append(list(pieces))

    def is_done(self):
        with self.world.changed:
            self.device.used()
            other = self.other()
            if self.posted and other.device.dead:
                raise RuntimeError("remote process exited")
            while self.posted and other.posted and not self.world.stalled:
                if self.posted[0][0] == other.posted[0][0]:
                    break  # both send, or both receive: a deadlock
                self._deliver(*((self, other) if self.posted[0][0] else (other, self)))
            return not self.posted

    def _deliver(self, sender, receiver):
        (_, (origin, size)), (_, (target, room)) = sender.posted.pop(0), receiver.posted.pop(0)
        if size != room:
            self.world.misuses.append("sizes differ")
        receiver.device.pool[target : target + size] = sender.device.pool[origin : origin + size]
        receiver.device.pool[target] ^= self.world.corrupting

    def abort(self):
        self.device.used()
        self.device.before("abort")
        with self.world.changed:
            self.posted, self.aborted = [], True


class Device:
    """A fabric. `hooks[name]` runs once, before that step."""

    def __init__(self, world):
        self.world = world
        self.pool = bytearray(os.urandom(2 * PAGES * PAGE))
        self.ends, self.posts, self.ids, self.hooks = [], [], [], {}
        self.threads = set()
        self.dead = False

    def before(self, step):
        self.hooks.pop(step, lambda: None)()

    def used(self):
        self.threads.add(threading.current_thread())
        if len(self.threads) > 1:
            self.world.misuses.append("NCCL was called from two threads")

    def unique_id(self):
        self.ids.append(os.urandom(8))
        return self.ids[-1]

    def join(self, unique_id, rank):
        self.used()
        self.before("join")
        with self.world.changed:
            ends = self.world.joining[unique_id]
            ends[rank] = End(self, ends, rank)
            self.ends.append(ends[rank])
            self.world.changed.notify_all()
            self.world.changed.wait_for(lambda: len(ends) == 2 or self.world.ended.is_set())
        self.before("warm_up")
        return ends[rank]

    def checksums(self, keys, pages):
        views = (self.pool[offset : offset + size] for offset, size in pages)
        return list(map(xxh3_64_intdigest, views, map(key_seed, keys)))


class Shard:
    """Its links, and the calls that peers make through Ray. A ticket lists the slots lent."""

    def __init__(self, world, incarnation, max_links, patience):
        self.incarnation = incarnation
        self.device = Device(world)
        self.counters = Counters()
        self.links = NcclLinks(self.device, incarnation, max_links, self.counters, patience)
        self.calls = []

    def count(self, name):
        return self.counters.snapshot().get(name, 0)

    def die(self):
        self.device.dead = True

    def pull(self, owner, slots=(0, 1, 5), into=(16, 17, 18), timeout_s=30):
        """True if NCCL carried the pages, which must then be exact."""
        source, destination = extents(slots), extents(into)
        for offset, size in destination:
            self.device.pool[offset : offset + size] = bytes(size)
        keys, deadline = [b"%d" % slot for slot in slots], time.monotonic() + timeout_s
        if not self.links.pull(
            owner, owner.incarnation, bytes(slots), keys, source, destination, deadline
        ):
            return False
        for (origin, size), (target, _) in zip(source, destination, strict=True):
            assert self.device.pool[target:][:size] == owner.device.pool[origin:][:size]
        return True

    def link_to(self, owner):
        eventually(lambda: self.pull(owner))
        # Each failed try sent an invitation, and a late one would mend a link that a test breaks.
        eventually(lambda: all(each.name != "kvcluster-invite" for each in threading.enumerate()))

    def _answer(self, call):
        self.calls.append(call)
        self.device.before(call)
        if self.device.dead:
            raise UnavailableError("the actor has died")

    def nccl_claim(self, token, caller):
        self._answer("nccl_claim")
        return self.links.claim(token, caller)

    def nccl_unclaim(self, token):
        self._answer("nccl_unclaim")
        self.links.unclaim(token)

    def nccl_join(self, token, caller, unique_id):
        self._answer("nccl_join")
        return self.links.join(token, caller, unique_id)

    def nccl_send(self, token, caller, ticket, runs, timeout_s):
        self._answer("nccl_send")
        keys = [b"%d" % slot for slot in ticket]
        try:
            return self.links.send(token, caller, keys, extents(ticket), runs, timeout_s)
        except TransferError as error:
            raise TransferError(str(error), "nccl") from None
