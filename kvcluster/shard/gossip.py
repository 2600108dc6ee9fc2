"""What a shard tells of its room and its recent saves, and what it hears from its neighbours."""

import contextlib
import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace

from msgspec import msgpack

from kvcluster.background import Loop
from kvcluster.errors import KVClusterError, UnavailableError
from kvcluster.index.directory import Directory
from kvcluster.protocol.records import ShardRecord
from kvcluster.shard.contents import Contents
from kvcluster.shard.peers import Peers
from kvcluster.store.neighbours import gossip_span_s, neighbours_of, whom_to_ask
from kvcluster.store.spilling import Gossip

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
        """From each neighbour that accepts spills, without its recent saves."""
        self.loop = Loop("gossip", self._listen, heartbeat_s)
        self._incarnation = incarnation
        self._contents = contents
        self._directory = directory
        self._peers = peers
        self._heartbeat_s = heartbeat_s
        self._beats = itertools.count()
        self._neighbours: list[bytes] = []
        self._chosen_from: object = None
        """They are chosen again only when the directory has read another list of shards."""

    def tell(self) -> bytes:
        """It is MessagePack, since JSON has no infinity."""
        if self._contents.is_draining:
            return b""
        with self._contents as store:
            gossip = store.spills.gossip(gossip_span_s(len(self._neighbours), self._heartbeat_s))
        return msgpack.encode(gossip)

    def hear(self, answers: Mapping[bytes, bytes]) -> None:
        """An empty answer is from a peer that accepts no spills, or is silent."""
        heard = {peer: _GOSSIP.decode(each) if each else None for peer, each in answers.items()}
        with self._contents as store:
            latest = {
                peer: max(self.latest.get(peer, gossip), gossip, key=lambda each: each.number)
                for peer in self._neighbours
                if (gossip := heard.get(peer, self.latest.get(peer)))
            }
            store.spills.hear(latest)
            self.latest = {peer: replace(each, recent_saves=b"") for peer, each in latest.items()}

    def ask_all(self, leaving: Collection[bytes]) -> dict[bytes, Gossip]:
        """Takes its neighbours from those who stay, and hears from all of them. This is for a
        drain, which cannot wait for their turns."""
        with contextlib.suppress(UnavailableError):
            self._directory.refresh()
        self.shards = self._directory.last_known().shards
        neighbours = neighbours_of(self._incarnation, self.shards.keys() - leaving)
        answers = {each: self._ask(each) for each in neighbours}
        with self._contents:
            self._neighbours, self._chosen_from = neighbours, None
            self.hear(answers)
            return self.latest

    def _listen(self) -> None:
        contents = self._contents
        if contents.is_draining:
            return
        with contextlib.suppress(UnavailableError):  # the publisher reports the index's failures
            self.shards = self._directory.members().shards
        shards, neighbours = self.shards, self._neighbours
        if shards is not self._chosen_from:
            neighbours = neighbours_of(self._incarnation, shards)
        answers = {each: self._ask(each) for each in whom_to_ask(neighbours, next(self._beats))}
        with contents:
            if not contents.is_draining:  # or it would offer the drain those that leave too
                self._neighbours, self._chosen_from = neighbours, shards
                self.hear(answers)
        contents.note_filled(contents.media.num_tiers - 1)

    def _ask(self, incarnation: bytes) -> bytes:
        try:
            return self._peers.prompt(self.shards[incarnation]).gossip()
        except (KVClusterError, KeyError):
            return b""
