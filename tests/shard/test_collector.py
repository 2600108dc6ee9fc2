"""What the garbage collector has to look at stays small, however many pages a shard has."""

import gc
import weakref

import pytest

from kvcluster.config.files import load_config
from kvcluster.shard import collector
from kvcluster.shard.collector import MAX_UNFROZEN, Collector
from kvcluster.shard.contents import Contents
from kvcluster.shard.media import Media
from tests.builders import eventually
from tests.store.stores import chain, new_store, save

PAGES = 3 * MAX_UNFROZEN


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def contents(monkeypatch):
    monkeypatch.setattr(collector, "_PERIOD_S", 3600)
    config = load_config({"pool": {"size": "1MiB", "device": "cpu"}})
    contents, threshold = Contents(Media(config, None), config.cache), gc.get_threshold()
    contents._store = new_store(PAGES, float)
    running = Collector(contents)
    yield contents
    running.close()
    gc.unfreeze()
    gc.set_threshold(*threshold)


def test_pages_are_frozen_as_a_shard_fills_and_as_it_turns_over(contents):
    for number in range(2 * PAGES // 1000):
        with contents as store:
            save(store, chain(f"{number}-", 1000))
        eventually(lambda: len(gc.get_objects()) < 2.2 * MAX_UNFROZEN)
    assert store.use()[0].num_pages == PAGES


@pytest.mark.usefixtures("contents")
def test_while_little_is_unfrozen_a_cycle_that_outlives_a_collection_is_still_freed():
    reference = weakref.ref(cycle := Cycle())
    collector.collect()
    del cycle
    collector.collect()
    assert reference() is None
