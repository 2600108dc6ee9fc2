"""The scheduler's decisions about weights and failed loads, as sequences of events."""

from types import SimpleNamespace as Fields

import pytest

from kvcluster.engines.vllm.messages import Finding, Report, Step
from kvcluster.engines.vllm.receipts import Receipts
from kvcluster.engines.vllm.stale_caches import SideCache, StaleCaches
from kvcluster.engines.vllm.tainted import TaintedBlocks
from kvcluster.engines.vllm.tracked import Tracked
from kvcluster.engines.vllm.versions import WeightsVersion


class TwoRanks:
    """Plays the ranks, which have started under the version "old"."""

    def __init__(self, *side_caches):
        self.receipts, self.caches, self.changes = Receipts(2), StaleCaches(side_caches), []
        self.version = WeightsVersion(2, self.receipts, self.caches, lambda: self.changes.append(1))
        self.survey("old")

    def step(self, is_empty=False):
        self.version.fill(step := Step(is_empty=is_empty), is_needed=True)
        return step

    def answer(self, survey, rank, name, is_mixed=False):
        found = Finding(survey=survey.number, name=name, first_name="old", is_mixed=is_mixed)
        self.version.hear(Report(findings={rank: found}))

    def survey(self, name, second_name=None):
        asked = self.step().survey
        self.answer(asked, 0, name), self.answer(asked, 1, second_name or name)
        self.receipts.note([self.step(is_empty=True).version.receipt] * 2)

    def may_save(self):
        return [self.version.may_save(has_media=each) for each in (False, True)]


def test_a_new_version_is_used_only_once_every_rank_has_attached_under_it():
    ranks = TwoRanks()
    ranks.version.note_reset()
    asked = ranks.step().survey
    ranks.answer(asked, 0, "new")
    assert (ranks.step().version, ranks.version.is_sent) == (None, False)
    ranks.answer(asked, 1, "new")
    receipt = ranks.step().version.receipt
    ranks.receipts.note([receipt])
    assert ranks.version.current is None
    ranks.receipts.note([receipt])
    assert ranks.version.current == "new"


def test_late_answers_and_receipts_do_not_outlive_a_reset():
    ranks = TwoRanks()
    ranks.version.note_reset()
    first = ranks.step().survey
    ranks.answer(first, 0, "second"), ranks.answer(first, 1, "second")
    receipt = ranks.step().version.receipt
    ranks.version.note_reset()
    ranks.receipts.note([receipt] * 2)
    ranks.answer(first, 0, "second"), ranks.answer(first, 1, "second")
    assert ranks.version.current is None
    ranks.survey("third")
    assert ranks.version.current == "third"


def test_an_update_of_one_rank_makes_a_version_of_its_own():
    versions = set()
    for names in (("old", "old"), ("old", "new"), ("new", "old"), ("new", "new")):
        ranks = TwoRanks()
        ranks.version.note_reset()
        ranks.survey(*names)
        versions.add(ranks.version.current)
    assert len(versions) == 4


def test_an_alarm_stops_saves_until_a_reset_if_any_rank_holds_old_kv():
    ranks = TwoRanks()
    ranks.version.hear(Report(is_alarmed=True))
    assert (ranks.may_save(), ranks.changes) == ([False, False], [1])
    asked = ranks.step().survey
    ranks.answer(asked, 0, "new"), ranks.answer(asked, 1, "new", is_mixed=True)
    assert ranks.may_save() == [False, False]
    ranks.version.note_reset()
    ranks.survey("new")
    assert (ranks.may_save(), ranks.version.current) == ([True, True], "new")


@pytest.mark.parametrize(
    ("cache", "meanwhile"),
    [(SideCache.CONNECTORS, [False] * 2), (SideCache.ENCODER, [True, False])],
)
def test_another_cache_is_stale_until_it_is_reset_together_with_the_prefix_cache(cache, meanwhile):
    ranks = TwoRanks(cache)
    ranks.caches.note_reset(cache)
    ranks.step()  # the old weights fill it again
    ranks.version.note_reset()
    ranks.survey("new")
    assert (ranks.may_save(), ranks.changes) == (meanwhile, [1])
    ranks.caches.note_reset(cache)
    assert ranks.may_save() == meanwhile
    ranks.version.note_reset()
    ranks.survey("new")
    assert (ranks.may_save(), ranks.version.current) == ([True, True], "new")


def test_a_pause_before_an_update_leaves_no_cache_stale():
    ranks = TwoRanks(*SideCache)
    ranks.version.note_reset()
    for cache in SideCache:
        ranks.caches.note_reset(cache)
    ranks.survey("new")
    assert (ranks.may_save(), ranks.changes) == ([True, True], [])


def test_a_failed_load_taints_requests_that_hit_its_blocks_in_later_steps():
    tables = {"failed": [1, 2, 3], "reader": [1, 2, 4], "its_reader": [4, 5], "other": [1, 6]}
    evicted = set()
    manager = Fields(
        get_block_ids=lambda name: [tables[name]], block_pool=Fields(evict_blocks=evicted.update)
    )
    requests = {name: Tracked(Fields(request_id=name, is_finished=bool)) for name in tables}
    tainted = TaintedBlocks(manager)
    tainted.note_step(7, [requests["failed"]], has_sync_loads=True)
    tainted.note_step(8, [requests["reader"], requests["other"]], has_sync_loads=False)
    assert tainted.first_unverified == 7
    tainted.note_failure({2})
    tainted.verified(7)
    tainted.note_step(9, [requests["its_reader"]], has_sync_loads=False)
    assert [name for name, each in requests.items() if each.may_save] == ["other"]
    assert evicted == {2, 3, 4, 5}
    assert tainted.first_unverified > 9
