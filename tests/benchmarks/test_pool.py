import pytest

from benchmarks.pool_layouts import TWO_MODELS, Shard
from benchmarks.pool_traffic import BLOCK_SIZE, THREE_BANDS, TWO_BANDS, Server, shifting_traffic
from kvcluster.pool.geometry import PoolGeometry


@pytest.mark.parametrize("specs", [TWO_BANDS, THREE_BANDS])
def test_the_pool_is_full_whenever_it_evicts_as_traffic_shifts(specs):
    geometry = PoolGeometry.of(specs, 4 << 30, BLOCK_SIZE)
    outcome = Server(geometry).serve(list(shifting_traffic(geometry, seed=1)))
    assert 0.95 <= outcome.lowest_utilisation < 1
    assert 0 < outcome.moved_per_saved < 1


def test_an_even_split_evicts_while_half_empty():
    geometry = PoolGeometry.of(TWO_BANDS, 4 << 30, BLOCK_SIZE)
    outcome = Server(geometry, (0.5, 0.5)).serve(list(shifting_traffic(geometry)))
    assert outcome.lowest_utilisation < 0.65


def test_each_tier_is_full_whenever_it_evicts_as_traffic_moves_between_models():
    (shard := Shard(8 << 30)).serve_in_turn(TWO_MODELS)
    assert all(0.9 <= tier.lowest_utilisation < 1 for tier in shard.tiers)
