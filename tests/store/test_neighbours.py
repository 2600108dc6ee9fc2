from collections import Counter

import pytest

from kvcluster.store.neighbours import gossip_span_s, neighbours_of, whom_to_ask


@pytest.mark.parametrize("num_shards", [1, 2, 9, 10, 33, 250])
def test_each_shard_asks_a_few_and_hears_its_neighbours_before_their_saves_are_dropped(num_shards):
    shards = [b"%d" % n for n in range(num_shards)]
    rings = [neighbours_of(own, shards) for own in shards]
    for beat in range(3):
        asked = Counter(peer for ring in rings for peer in whom_to_ask(ring, beat))
        assert [asked[each] for each in shards] == [min(num_shards - 1, 8)] * num_shards
    beats = range(7, 7 + int(gossip_span_s(len(rings[0]), 3.0) / 3.0 / 2))
    heard = {peer for beat in beats for peer in whom_to_ask(rings[0], beat)}
    assert len(heard - {shards[0]}) == min(num_shards - 1, 32)
