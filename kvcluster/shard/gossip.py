"""What a shard tells its peers of its room and its recent saves, and what it hears from them."""

import contextlib
import itertools
from collections.abc import Collection, Mapping

from msgspec import msgpack

from kvcluster.background import Loop
from kvcluster.errors import KVClusterError, UnavailableError
from kvcluster.index.directory import Directory
from kvcluster.protocol.records import ShardRecord
from kvcluster.shard.contents import Contents
from kvcluster.shard.peers import Peers
from kvcluster.store.spilling import Gossip, gossip_span_s, whom_to_ask

_GOSSIP = msgpack.Decoder(Gossip)


class Gossiper:
    def __init__(
        self,
        incarnation: bytes,
        contents: Contents,
        directory: Directory,
        peers: Peers,
        heartbeat_s: float,
    ) -> None:
        self.shards: dict[bytes, ShardRecord] = {}
        """The live shards when it last looked, this one included."""
        self.latest: dict[bytes, Gossip] = {}
        """From each peer that accepts spills."""
        self.loop = Loop("gossip", self._listen, heartbeat_s)
        self._incarnation = incarnation
        self._contents = contents
        self._directory = directory
        self._peers = peers
        self._heartbeat_s = heartbeat_s
        self._beats = itertools.count()

    def tell(self) -> bytes:
        """It is MessagePack, since JSON has no infinity."""
        if self._contents.is_draining:
            return b""
        with self._contents as store:
            gossip = store.spills.gossip(gossip_span_s(len(self.shards), self._heartbeat_s))
        return msgpack.encode(gossip)

    def hear(self, answers: Mapping[bytes, bytes]) -> None:
        """An empty answer is from a peer that accepts no spills, or is silent."""
        heard = {peer: _GOSSIP.decode(each) if each else None for peer, each in answers.items()}
        with self._contents as store:
            self.latest = {
                peer: max(self.latest.get(peer, gossip), gossip, key=lambda each: each.number)
                for peer, gossip in {**self.latest, **heard}.items()
                if gossip and peer in self.shards
            }
            store.spills.hear(self.latest)

    def ask_all(self, leaving: Collection[bytes]) -> dict[bytes, Gossip]:
        """Hears from all who stay. This is for a drain, which cannot wait for their turns."""
        with contextlib.suppress(UnavailableError):
            self._directory.current()
        self.shards = self._directory.last_known().shards
        gone = {self._incarnation, *leaving}
        self.hear({each: b"" if each in gone else self._ask(each) for each in self.shards})
        return self.latest

    def _listen(self) -> None:
        contents = self._contents
        if contents.is_draining:
            return
        with contextlib.suppress(UnavailableError):  # the publisher reports the index's failures
            self.shards = self._directory.current().shards
        asked = whom_to_ask(self._incarnation, self.shards, next(self._beats))
        answers = {each: self._ask(each) for each in asked}
        with contents:
            if not contents.is_draining:  # or it would offer the drain those that leave too
                self.hear(answers)
        contents.note_filled(contents.media.num_tiers - 1)

    def _ask(self, incarnation: bytes) -> bytes:
        try:
            return self._peers.prompt(self.shards[incarnation]).gossip()
        except (KVClusterError, KeyError):
            return b""
