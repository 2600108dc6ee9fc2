"""The disk tier under random writes, reads and drops, over a model of the slab."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvcluster.store.disk.records import ALIGNMENT, CHECKSUM_BYTES, Record
from kvcluster.store.disk.tier import DiskTier
from kvcluster.store.records import Origin, Removed
from tests.builders import Clock
from tests.store.invariants import check_disk

CAPACITY = 32 * ALIGNMENT
PAGE_BYTES = {b"a": 100, b"b": ALIGNMENT, b"c": ALIGNMENT + 1}
"""By tenant."""
KEYS = {salt: [salt + b"%07d" % number for number in range(32)] for salt in PAGE_BYTES}
ALL_KEYS = [key for keys in KEYS.values() for key in keys]
tenants, picks = st.sampled_from(list(KEYS)), st.integers(0, 31)


def origin_of(salt):
    return Origin(b"namespace", salt=salt)


class Disk(RuleBasedStateMachine):
    """A key is as long as a checksum, and stands for its page's bytes and for its checksum."""

    @initialize(share=st.sampled_from([None, 0.25, 0.5]))
    def open(self, share):
        self.share, self.clock, self.slab = share, Clock(), {}
        self.restart([], 0)

    def restart(self, records, hand):
        self.events, self.announced, self.writing, self.reading = [], set(), [], []
        self.disk = DiskTier(CAPACITY, self.clock, self.events, self.share)
        for each in records:
            fields = each.offset, each.page_bytes, each.num_pages, each.joined_keys, each.origin
            self.disk.restore(Record(*fields, each.checksums))
        self.disk.end_restoring(hand)

    @rule()
    def reopen(self):
        before, records = self.readable(), self.disk.readable(self.disk.records())
        self.restart(records, records[-1].end if records else 0)
        assert self.readable() == before

    @rule(salt=tenants, first=picks, count=st.integers(1, 32), commits=st.booleans())
    def write(self, salt, first, count, commits):
        keys = (KEYS[salt] * 2)[first : first + count]
        keys = [key for key, lacks in zip(keys, self.disk.lacks(keys), strict=True) if lacks]
        while keys and (record := self.reserve(keys, salt)):
            del keys[: record.num_pages]
            self.writing.append(record)
            if not commits:
                break
            self.end_write(len(self.writing) - 1, True)

    def reserve(self, keys, salt):
        before, usage = self.disk.readable(self.disk.records()), self.disk.tenants
        held_bytes = Counter(usage.bytes)
        record = self.disk.reserve(keys, PAGE_BYTES[salt], origin_of(salt))
        victims = {each.origin.salt for each in before if each.state == "dropped"} - {salt}
        if record and any(held_bytes[each] <= usage.limit_bytes for each in victims):
            assert usage.bytes[salt] <= usage.limit_bytes, "it grew at a fair tenant's expense"
        if record:
            for each in (*self.writing, *(each for lease in self.reading for each in lease)):
                assert each.end <= record.offset or record.end <= each.offset, "it is leased"
            self.slab |= dict.fromkeys(range(record.offset, record.end, ALIGNMENT))
        return record

    @precondition(lambda self: self.writing)
    @rule(pick=picks, commits=st.booleans())
    def end_write(self, pick, commits):
        record = self.writing.pop(pick % len(self.writing))
        if commits:
            self.slab |= {record.page(at).offset: key for at, key in enumerate(record.keys())}
            was_dropped = record.state == "dropped"
            assert self.disk.commit(record, record.joined_keys) != was_dropped
        self.disk.let_go([record])

    @rule(salt=tenants, first=picks, count=st.integers(1, 8))
    def begin_read(self, salt, first, count):
        self.disk.touch(keys := KEYS[salt][first : first + count])
        self.reading.append(set(filter(None, self.disk.find(keys))))
        self.disk.hold(self.reading[-1])

    @precondition(lambda self: self.reading)
    @rule(pick=picks)
    def end_read(self, pick):
        self.disk.let_go(self.reading.pop(pick % len(self.reading)))

    @rule(salt=tenants)
    def invalidate(self, salt):
        before = self.readable()
        matching = [each for each in self.disk.records() if each.origin.salt == salt]
        count = self.disk.drop(matching, "invalidated")
        assert self.readable() == before - set(KEYS[salt])
        assert (count, all(self.disk.lacks(KEYS[salt]))) == (len(before & set(KEYS[salt])), True)

    @rule(num_pages=st.sampled_from([1, 3, 1000]))
    def sweep(self, num_pages):
        if not self.disk.sweep(num_pages):
            self.hear_events()
            assert self.announced == self.readable()

    def readable(self):
        return {key for key, has in zip(ALL_KEYS, self.disk.has(ALL_KEYS), strict=True) if has}

    def hear_events(self):
        for event in self.events:
            assert {key in self.announced for key in event.keys} == {isinstance(event, Removed)}
            self.announced ^= set(event.keys)
        self.events.clear()

    @invariant()
    def the_books_add_up(self):
        leased = [each for lease in self.reading for each in lease]
        check_disk(self.disk, leased)
        leases = Counter(leased + self.writing)
        assert all(each.num_leases == leases[each] for each in (*self.disk.records(), *leases))

    @invariant()
    def the_events_give_the_readable_keys_and_those_not_yet_swept(self):
        self.hear_events()
        unswept = [each.keys() for each, cause in self.disk._unswept.items() if cause]
        assert self.announced == self.readable().union(*unswept)

    @invariant()
    def each_page_is_where_it_was_written(self):
        for key, page in zip(ALL_KEYS, self.disk.pages(ALL_KEYS), strict=True):
            assert page is None or self.slab[page.offset] == page.checksum == key


TestDisk = Disk.TestCase
TestDisk.settings = settings(max_examples=40, stateful_step_count=40)


def filled(keys, salt=b"b", disk=None):
    if disk is None:
        disk = DiskTier(CAPACITY, Clock(), [], None)
        disk.end_restoring(0)
    for key in keys:
        disk.commit(
            record := disk.reserve([key], ALIGNMENT, origin_of(salt)), bytes(CHECKSUM_BYTES)
        )
        disk.let_go([record])
    return disk


def test_a_record_that_was_used_is_spared_for_one_lap():
    disk = filled(KEYS[b"b"])
    disk.touch(used := KEYS[b"b"][:1])
    filled(KEYS[b"a"][:31], disk=disk)
    assert disk.has(KEYS[b"b"]) == [True] + [False] * 31
    assert filled(KEYS[b"c"][:1], disk=disk).has(used) == [False]


def test_a_tenant_that_floods_the_disk_evicts_only_itself():
    disk = DiskTier(CAPACITY, Clock(), [], 0.5)
    disk.end_restoring(0)
    filled(KEYS[b"a"][:8], b"a", disk)
    filled(KEYS[b"b"] + KEYS[b"c"], b"b", disk)
    assert disk.tenants.bytes == {b"a": 8 * ALIGNMENT, b"b": 24 * ALIGNMENT}


def test_a_paused_disk_has_no_page_and_takes_none_until_the_time_is_up():
    disk = filled(keys := KEYS[b"b"][:1])
    disk.pause(5)
    assert (disk.has(keys), disk.lacks(keys), disk.takes_writes) == ([False], [False], False)
    disk._clock.now = 5
    assert (disk.has(keys), disk.takes_writes) == ([True], True)
