from kvcluster.keys.runs import RUN_ID_BYTES
from kvcluster.shard.draining import Drainer
from kvcluster.store import page_table
from tests.builders import checked_load, saved_prompt
from tests.in_process import InProcessCluster


def test_a_drain_lists_the_warmest_prompt_first_and_heads_before_tails(redis_server, monkeypatch):
    monkeypatch.setattr(page_table, "SEGMENT_PAGES", 2)
    with InProcessCluster(redis_server.url, nodes=1, cache={"eviction": "lru"}) as cluster:
        worker = cluster.attach("a")
        used, *_ = [saved_prompt(worker, num_blocks) for num_blocks in (3, 4, 5)]
        assert checked_load(worker, *used)
        pages = Drainer(cluster.shards[0].contents, None, None, None, 0)._warmest_first()
    slots = [page.key[12 + RUN_ID_BYTES] for page in pages]
    assert slots == [*range(3), *range(5), *range(4)]
