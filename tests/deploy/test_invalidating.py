from types import SimpleNamespace

import pytest

from kvcluster.config.files import load_config
from kvcluster.store.invalidation import Selector
from kvcluster_actors import invalidating


@pytest.mark.parametrize(
    ("num_late", "steps"), [(0, "round record round"), (2, "round record " * 2)]
)
def test_pages_that_only_the_second_round_finds_are_recorded_too(monkeypatch, num_late, steps):
    taken, counts = [], iter([5, num_late])
    monkeypatch.setattr(invalidating, "_round", lambda *_: taken.append("round") or next(counts))
    monkeypatch.setattr(invalidating, "_record", lambda *_: not taken.append("record"))
    config = load_config({"pool": {"disk_path": "/disk", "disk_size": "1GB"}})
    num_pages = invalidating.invalidate(config, Selector(), SimpleNamespace(announce=id))
    assert (num_pages, taken) == (5 + num_late, steps.split())
