"""An admitted slab serves no record that an invalidation voided, whoever was lost meanwhile."""

import random

import pytest

from kvcluster.store.disk import ledger
from kvcluster.store.disk.roll_call import RollCall
from kvcluster.store.invalidation import Selector
from kvcluster.store.records import Origin
from tests.store.disk.slabs import ModelSlab, call_the_roll

NAMES = "ABCD"


def identity(roll):
    return frozenset(roll.history.items()), roll.members


class Deployment:
    """Each public method is an event, which does nothing where it cannot happen."""

    def __init__(self, chance):
        self.chance = chance
        self.slabs = {name: ModelSlab() for name in NAMES}
        self.running, self.placed = set(), set()
        self.voided = set()
        """The records that must not be served, each as a slab and a number in its journal."""
        self.past = {}
        """For each roll, those that its maker knew of. It does not rely on `Roll.follows`."""
        self.lose_supervisor()

    def lose_supervisor(self, _=None):
        self.roll_call, self.notices, self.known = RollCall(), {}, set()
        self.voided_in_this_life = set()

    def start(self, name):
        if name not in self.running:
            self.slabs[name].open()
            self.running.add(name)
            self.placed.add(name)

    def crash(self, name):
        self.running.discard(name)

    def remove(self, name):
        self.crash(name)
        self.placed.discard(name)

    def wipe(self, name):
        self.crash(name)
        self.slabs[name] = ModelSlab()

    def restart_all(self, _):
        self.running, self.placed = set(), set()
        self.lose_supervisor()
        for name in self.chance.sample(NAMES, self.chance.randint(1, len(NAMES))):
            self.start(name)

    def send_notices(self, _=None):
        """A notice that has not arrived stays on its way, and grows stale."""
        for name, notice in self.roll_call.notices(self.placed, admits=True).items():
            self.notices.setdefault(name, notice)
            if notice.roll:
                self.known.add(identity(notice.roll))
                self.past.setdefault(identity(notice.roll), set(self.known))

    def answer(self, name):
        if name in self.running:
            report = self.slabs[name].answer(self.notices.pop(name, None))
            self.roll_call.hear(name, report)
            self.known |= self.past.get(identity(report.roll), set())

    def save(self, name):
        if name in self.running:
            self.slabs[name].save()

    def heartbeats(self, _=None):
        for _ in range(3):
            self.send_notices()
            for name in NAMES:
                self.answer(name), self.save(name)

    def write(self, _):
        for name in sorted(self.running):
            self.slabs[name].write(Origin(b"namespace", self.chance.choice("xyz")))

    def invalidate(self, name):
        """Every running slab learns of it. It returns, since this one makes it durable."""
        if name not in self.running:
            return
        news = self.roll_call.announce(selector := Selector(weights=self.chance.choice("xyz")))
        for each in self.running:
            self.slabs[each].ledger.merge(news)
        self.save(name)
        for slab in self.slabs.values():
            matching = (at for at, (each, _) in enumerate(slab.journal) if selector.matches(each))
            records = {(slab, at) for at in matching}
            self.voided_in_this_life |= records
            self.voided |= records if self._waits_for(slab, self.slabs[name]) else set()

    def _waits_for(self, slab, recorder):
        """The known limit: an invalidation is lost if a last roll after the slab's own leaves out
        the recorder, and then only the slabs on that roll return."""
        held = [each.durable_roll for each in self.slabs.values()]
        coming = [self.slabs[each].roll for each in self.running]
        coming += [each.roll for each in self.notices.values() if each.roll]
        return not any(
            self._follows(roll, slab.durable_roll)
            and recorder.id not in roll.members
            and not any(
                each.id in roll.members
                and each.durable_roll != roll
                and self._follows(each.durable_roll, roll)
                for each in self.slabs.values()
            )
            for roll in held + coming
        )

    def _follows(self, later, earlier):
        return identity(earlier) in self.past.get(identity(later), ())

    def served(self):
        slabs = (self.slabs[name] for name in self.running)
        return {(slab, number) for slab in slabs for number in slab.served()}


WEIGHTS = {
    "start": 4, "crash": 2, "remove": 2, "wipe": 0.3, "restart_all": 1.5, "lose_supervisor": 1,
    "send_notices": 4, "answer": 8, "save": 3, "heartbeats": 3, "write": 3, "invalidate": 3,
}  # fmt: skip


@pytest.mark.parametrize("max_entries", [2, 4096])
def test_no_sequence_of_faults_brings_an_invalidated_record_back(monkeypatch, max_entries):
    """Telling sequences are long and rare, and plain seeds try far more of them than hypothesis."""
    monkeypatch.setattr(ledger, "MAX_ENTRIES", max_entries)
    num_served = num_voided = 0
    for seed in range(200):
        world = Deployment(chance := random.Random(seed))
        for event in chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=100):
            getattr(world, event)(chance.choice(NAMES))
            served = world.served()
            assert not served & (world.voided | world.voided_in_this_life), (seed, event)
        num_served, num_voided = num_served + len(served), num_voided + len(world.voided)
    assert min(num_served, num_voided) > 100, "the sequences no longer reach what they test"


def restart(slabs, names):
    """Starts a new deployment on these slabs. Returns its roll call, and the names admitted."""
    running = {name: slabs[name] for name in names}
    for slab in running.values():
        slab.open()
    call_the_roll(roll_call := RollCall(), running)
    return roll_call, "".join(name for name in names if slabs[name].is_admitted)


def only(slabs, names):
    return {name: slabs[name] for name in names}


@pytest.fixture
def slabs():
    return {name: ModelSlab() for name in NAMES}


@pytest.mark.parametrize(
    ("returning", "admitted"), [("ABD", "ABD"), ("ABCD", "ABCD"), ("ABC", ""), ("C", "")]
)
def test_after_a_full_stop_all_wait_for_the_last_roll(slabs, returning, admitted):
    roll_call, _ = restart(slabs, "ABC")
    for names in ("AB", "ABD"):
        call_the_roll(roll_call, only(slabs, names))
    assert restart(slabs, returning)[1] == admitted


def test_a_slab_that_went_on_apart_does_not_vouch_for_the_others(slabs):
    """A dies as C joins, so it never hears of the later rolls that C is on."""
    roll_call, _ = restart(slabs, "A")
    roll_call.hear("C", slabs["C"].answer(None))
    roll_call.hear("C", slabs["C"].answer(roll_call.notices("AC", admits=True)["C"]))
    call_the_roll(roll_call, only(slabs, "C"))
    assert restart(slabs, "AB")[1] == "AB"
    assert restart(slabs, "BC")[1] == "C"


def test_restarts_of_the_same_slabs_add_nothing_to_their_roll(slabs):
    restart(slabs, "AB")
    roll = slabs["A"].roll
    assert (restart(slabs, "AB")[1], slabs["A"].roll) == ("AB", roll)


def test_no_slab_is_admitted_while_more_reports_are_expected(slabs):
    (roll_call := RollCall()).hear("A", slabs["A"].answer(None))
    assert roll_call.notices("AB", admits=False)["A"].roll is None
    assert roll_call.notices("AB", admits=True)["A"].roll.members == {slabs["A"].id}
