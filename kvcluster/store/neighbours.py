"""Which peers a shard hears from and spills to. Their number does not grow with the fleet.

Shards stand in a ring, in the order of their incarnations, which are random. A shard's neighbours
are the next few, so each is also the neighbour of that many others, and is asked as often as any.
"""

import heapq
import math
from collections.abc import Iterable, Sequence

MAX_NEIGHBOURS = 32
_ASKED_PER_BEAT = 8
_GOSSIP_ROUNDS = 5  # so that a peer may miss some


def neighbours_of(own: bytes, shards: Iterable[bytes]) -> list[bytes]:
    peers = (each for each in shards if each != own)
    return heapq.nsmallest(MAX_NEIGHBOURS, peers, key=lambda each: (each < own, each))


def whom_to_ask(neighbours: Sequence[bytes], beat: int) -> list[bytes]:
    """Returns a few of them, in turn."""
    count = min(len(neighbours), _ASKED_PER_BEAT)
    return [neighbours[(beat * count + n) % len(neighbours)] for n in range(count)]


def gossip_span_s(num_neighbours: int, heartbeat_s: float) -> float:
    """Returns how far back a shard's recent saves must reach, for peers that ask in turn."""
    beats_per_round = max(1, math.ceil(num_neighbours / _ASKED_PER_BEAT))
    return _GOSSIP_ROUNDS * beats_per_round * max(heartbeat_s, 1.0)
