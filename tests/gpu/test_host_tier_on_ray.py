"""The host tier under real shard actors. On a GPU it is pinned memory."""

import pytest

import kvcluster
from tests.builders import TINY_PAGE_BYTES, eventually, tiny_model
from tests.shard.test_host_tier import holders, saved
from tests.shard.test_pulls import load


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_four_times_the_pool_is_served_from_the_host_tier(device):
    pool = {"size": 66 * TINY_PAGE_BYTES, "host_size": "1MiB", "device": device}
    config = {"pool": pool, "transfer": {"max_nccl_links": 1}}
    with (
        kvcluster.local(tiny_model(), nodes=2, config=config) as cluster,
        cluster.attach("a", node=0) as a,
        cluster.attach("b", node=1) as b,
    ):
        prompts = [saved(a, 32, seed) for seed in range(8)]
        eventually(lambda: holders(cluster, prompts[0][0]) == {("host", 512)})
        assert holders(cluster, prompts[-1][0]) == {("gpu" if device == "cuda" else "host", 512)}
        for worker in (b, a):
            assert [load(worker, *each) for each in prompts] == [512] * 8
        assert b.stats()["pulled_bytes.tcp"] >= 192 * TINY_PAGE_BYTES
        assert a.stats()["pulled_bytes.host"] == 256 * TINY_PAGE_BYTES
