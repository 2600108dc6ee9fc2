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
from kvcluster.errors import UnavailableError
from kvcluster.memory.host import HostMemory
from kvcluster.metrics.counters import Counters
from kvcluster.store.records import POOL
from kvcluster.transport.interface import Transfer
from kvcluster.transport.nccl.links import NcclLinks, Patience
from kvcluster.transport.nccl.traffic import Traffic
from kvcluster.transport.nccl.transport import NcclTransport
from tests.builders import Clock, eventually
from tests.copy.layouts import noise
from tests.transport.owners import SimpleTickets, page_contents, record_of, slots_at

PAGE = 64
PAGES = 16
HALF_BYTES = 4 * PAGE
HOST = 1


class GpuMemory(HostMemory):
    """The only kind of memory that the simulated fabric reaches."""


def noisy_media(num_bytes, seed):
    """Returns a pool and a host tier, by tier. No two pages of them are alike."""
    media = {POOL: GpuMemory.allocate(num_bytes), HOST: HostMemory.allocate(num_bytes)}
    for tier, medium in media.items():
        medium.array[:] = noise(num_bytes, (seed, tier))
    return media


def wait_for_invitations():
    eventually(lambda: all(each.name != "kvcluster-invite" for each in threading.enumerate()))


class World:
    def __init__(self):
        self.changed = threading.Condition()
        self.joining = defaultdict(dict)
        self.shards = []
        self.misuses = []
        self.stalled = self.corrupting = False
        self.ended = threading.Event()
        self.clock = Clock()
        """It ages only the counts of traffic."""

    def shard(self, max_links=4, **patience):
        patience = Patience(**{"claim_wait_s": 30, "claim_ttl_s": 30, "rejoin_s": 0.01} | patience)
        self.shards.append(Shard(self, len(self.shards), max_links, patience))
        return self.shards[-1]

    def end(self):
        with self.changed:
            self.ended.set()
            self.changed.notify_all()
        for shard in self.shards:
            shard.transport.close()


class End:
    """A communicator."""

    def __init__(self, device, ends, rank):
        self.device, self.world = device, device.world
        self.other = lambda: ends[1 - rank]
        self.posted = []
        self.aborted = False

    def post(self, medium, pieces, sending):
        with self.world.changed:
            self.device.used()
            if self.aborted or any(end.posted for end in self.device.ends):
                self.world.misuses.append("posted on an aborted link, or beside another transfer")
            if not self.device.reaches(medium):
                self.world.misuses.append("posted host memory")
            self.posted += [(sending, medium.array[at : at + size]) for at, size in pieces]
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
        (_, origin), (_, target) = sender.posted.pop(0), receiver.posted.pop(0)
        if len(origin) != len(target):
            self.world.misuses.append("sizes differ")
        target[:] = origin
        target[0] ^= self.world.corrupting

    def abort(self):
        self.device.used()
        self.device.before("abort")
        with self.world.changed:
            self.posted, self.aborted = [], True


class Device:
    """A fabric. `hooks[name]` runs once, before that step."""

    def __init__(self, world):
        self.world = world
        self.allocations = []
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

    def reaches(self, medium):
        return isinstance(medium, GpuMemory)

    def allocate(self, num_bytes):
        self.allocations.append(num_bytes)
        return GpuMemory.allocate(num_bytes)

    def checksums(self, keys, pages):
        if not self.reaches(pages.medium):
            self.world.misuses.append("the checksum kernel was given host memory")
        return list(map(xxh3_64_intdigest, page_contents(pages), map(key_seed, keys)))


class Shard:
    """A shard's NCCL transport on a node of its own, and the calls that peers make through Ray."""

    def __init__(self, world, number, max_links, patience):
        self.incarnation = bytes([number])
        self.record = record_of(self.incarnation, node=number, gpu=f"GPU-{number}")
        self.media = noisy_media(2 * PAGES * PAGE, number)
        self.device, self.counters, self.tickets = Device(world), Counters(), SimpleTickets()
        self.links = NcclLinks(
            self.device, self.incarnation, self.tickets, max_links, self.counters, patience
        )
        self.links.traffic = Traffic(world.clock)
        self.transport = NcclTransport(self.record.placement, self.links)
        self.calls = []

    def count(self, name):
        return self.counters.snapshot().get(name, 0)

    def die(self):
        self.device.dead = True

    def joins(self, owner):
        return self.transport.joins(owner.record, owner, POOL, self.media[POOL])

    def pull(self, owner, slots=(0, 1, 5), into=(16, 17, 18), tiers=(POOL, POOL), timeout_s=30):
        """True if NCCL carried the pages, which must then be exact. The owner's tier is first."""
        source = slots_at(owner.media[tiers[0]], slots, PAGE)
        destination = slots_at(self.media[tiers[1]], into, PAGE)
        for offset in destination.offsets:
            destination.medium.array[offset : offset + PAGE] = 0
        keys = [b"%d" % slot for slot in slots]
        transfer = Transfer(
            owner=owner.record,
            peer=owner,
            ticket=owner.tickets.grant(keys, source),
            pages=list(range(len(keys))),
            keys=keys,
            tier=tiers[0],
            offsets=source.offsets,
            destination=destination,
            deadline=time.monotonic() + timeout_s,
        )
        if not (self.joins(owner) and self.transport.read(transfer)):
            return False
        assert page_contents(destination) == page_contents(source)
        return True

    def link_to(self, owner):
        eventually(lambda: self.pull(owner))
        # Each failed try sent an invitation, and a late one would mend a link that a test breaks.
        wait_for_invitations()

    def call_transport(self, transport, method, *arguments):
        assert transport == self.transport.name
        self.calls.append(method)
        self.device.before(f"asked to {method}")
        if self.device.dead:
            raise UnavailableError("the actor has died")
        return getattr(self.links, method)(*arguments)
