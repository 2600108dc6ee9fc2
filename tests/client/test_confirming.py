import pytest

from kvcluster import Rank
from kvcluster.client.adapters import ClusterControls
from kvcluster.deploy.nearby import nearby_deployment
from kvcluster.errors import DeploymentError, UnavailableError
from tests.builders import BLOCK, fresh_request, random_kv
from tests.in_process import InProcessCluster


def test_only_what_an_owner_has_is_confirmed_and_nothing_is_held(redis_server):
    with InProcessCluster(redis_server.url) as cluster:
        a, _ = cluster.attach("a", node=0), cluster.attach("b", node=1)
        request = fresh_request(4 * BLOCK + 1)
        a.save(request, random_kv(a, 4 * BLOCK))
        assert ClusterControls(cluster).confirm(request, "b", "v1", 1000).tokens == 4 * BLOCK
        assert (
            ClusterControls(cluster).confirm(request, "b", "v1", 3 * BLOCK - 1).tokens == 2 * BLOCK
        )
        local = [
            ClusterControls(cluster).confirm(request, n, "v1", 1000).local_tokens for n in "ab"
        ]
        assert local == [4 * BLOCK, 0]
        assert cluster.leases(0) == cluster.leases(1) == 0
        with pytest.raises(UnavailableError, match="not attached with these weights"):
            ClusterControls(cluster).confirm(request, "b", "v2", 1000)

        def die(*_):
            raise UnavailableError("the actor is dead")

        cluster.before_peer_call = die
        assert cluster.lookup(request).tokens == 4 * BLOCK
        assert ClusterControls(cluster).confirm(request, "b", "v1", 1000).tokens == 0


def test_every_rank_must_have_its_slice(redis_server):
    with InProcessCluster(redis_server.url, tensor_parallel=2) as cluster:
        ranks = [cluster.attach("a", node=n, rank=Rank(tp=2, tp_rank=n)) for n in range(2)]
        request = fresh_request(4 * BLOCK + 1)
        for worker, num_blocks in zip(ranks, (4, 2), strict=True):
            worker.save(request, random_kv(worker, num_blocks * BLOCK))
        assert ClusterControls(cluster).confirm(request, "a", "v1", 1000) == (
            2 * BLOCK,
            2 * BLOCK,
            0,
        )


def test_a_deployment_is_found_by_its_shard_on_this_machine(redis_server):
    with InProcessCluster(redis_server.url, nodes=1) as cluster:
        assert nearby_deployment(cluster.name) == (cluster.name, redis_server.url)
    with pytest.raises(DeploymentError, match=f"no deployment named {cluster.name} has a shard"):
        nearby_deployment(cluster.name)
