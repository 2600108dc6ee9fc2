"""One contract for every index."""

import dataclasses
import time

from kvcluster.index.directory import Directory
from kvcluster.index.interface import TierKind
from kvcluster.index.sweeper import Sweeper
from kvcluster.protocol.records import ShardStats
from tests.builders import eventually
from tests.index.listing import LONG_S, OTHER_TAG, Lister, chain, holders, shard

STATS = ShardStats(pool_bytes=1, used_bytes=0, pages=0, leases=0, nccl_links=0, counters={})


def live(directory):
    return list(directory.current().shards.values())


def listed_fields(index):
    cursor, fields = None, set()
    while cursor != b"":
        cursor, found = index.blocks.scan(cursor or b"")
        fields.update(*found.values())
    return fields


def test_an_empty_index(index):
    assert live(Directory(index, time.monotonic)) == []
    assert (holders(index, chain(("a", 1))), holders(index, [])) == ([set()], [])
    assert not listed_fields(index)


def test_entries_name_incarnation_slice_and_tier(index):
    a, b, hashes = Lister(index, 0), Lister(index, 1), chain(("p", 3))
    a.publish(hashes[:2])
    a.publish(hashes, slice(1, 2), tag=OTHER_TAG)
    b.publish(hashes, slice(1, 2), tier=TierKind.DISK)
    second = {a.entry(), a.entry(OTHER_TAG), b.entry(tier=TierKind.DISK)}
    assert holders(index, hashes) == [{a.entry()}, second, set()]
    a.publish(hashes, is_stored=False)
    assert holders(index, hashes) == [set(), second - {a.entry()}, set()]


def test_long_prompts_that_part_within_a_run_are_each_listed_to_the_block(index):
    a = Lister(index)
    first, second, third = (chain(("system", 70), (name, 1000)) for name in "xyz")
    a.publish(first)
    a.publish(second[:999])
    counts = [sum(map(bool, holders(index, each))) for each in (first, second, third)]
    assert counts == [1070, 999, 70]
    a.publish(first, slice(70, None), is_stored=False)
    assert [sum(map(bool, holders(index, each))) for each in (first, second)] == [70, 999]
    a.publish(second, is_stored=False)
    assert listed_fields(index) <= {a.writer}
    assert index.blocks.is_intact(a.writer)


def test_only_the_fields_that_are_named_are_read(index):
    a, b = Lister(index, 0), Lister(index, 1)
    for each in (a, b):
        each.note(chain(("p", 1)))
    [ours], [theirs] = (each.table.take(each.writer, 9) for each in (a, b))
    index.blocks.write(a.writer, [ours])
    index.blocks.write(b.writer, [theirs])
    _, (both, one) = index.blocks.read([ours.key] * 2, {1: [ours.field, b"absent"]})
    assert (len(both), one) == (2, {ours.field: ours.value})


def test_a_restarted_shard_voids_its_predecessor_and_its_late_writes(index):
    old, hashes = Lister(index, started_at=1), chain(("p", 2))
    old.publish(hashes[:1])
    new = shard(started_at=2)
    assert not index.membership.heartbeat(new, LONG_S)
    assert index.membership.join(new, LONG_S)
    old.publish(hashes)
    assert not index.membership.heartbeat(old.record, LONG_S)
    assert not index.membership.join(old.record, LONG_S)
    index.membership.withdraw(new.name, old.record.incarnation)
    assert (live(Directory(index, time.monotonic)), holders(index, hashes)) == ([new], [set()] * 2)


def test_a_new_term_voids_the_entries_of_the_last(index):
    a, hashes = Lister(index), chain(("p", 1))
    a.publish(hashes)
    assert index.membership.join(dataclasses.replace(a.record, term=1), LONG_S)
    assert not index.membership.heartbeat(a.record, LONG_S)
    assert holders(index, hashes) == [set()]


def test_a_lapsed_shard_leaves_must_join_again_and_is_swept_alone(index):
    kept, dead, hashes = Lister(index, 0), Lister(index, 1), chain(("p", 6000))
    directory = Directory(index, time.monotonic)
    dead.publish(hashes)
    kept.publish(hashes[:7])
    assert len(live(directory)) == 2
    assert index.membership.heartbeat(dead.record, 0.01)
    eventually(lambda: live(directory) == [kept.record])
    assert holders(directory, hashes) == [{kept.entry()}] * 7 + [set()] * 5993
    assert not index.membership.heartbeat(dead.record, LONG_S)

    def is_swept():  # a key that moves between primaries can slip through one pass
        sweeper = Sweeper(kept.record.incarnation, index.blocks, directory)
        for _ in range(9):
            sweeper.step(directory.current())
        return {field[: len(kept.writer)] for field in listed_fields(index)} == {kept.writer}

    eventually(is_swept)
    assert holders(directory, hashes[:7]) == [{kept.entry()}] * 7


def test_a_reader_follows_every_change(index):
    directory, (a, b) = Directory(index, time.monotonic), (shard(0), shard(1))
    for each in (a, b):
        index.membership.join(each, LONG_S)
    assert live(directory) == [a, b]
    assert index.membership.heartbeat(changed := dataclasses.replace(a, pid=2), LONG_S)
    assert live(directory) == [changed, b]
    index.membership.withdraw(b.name, b.incarnation)
    index.membership.join(c := shard(2), LONG_S)
    assert live(directory) == live(Directory(index, time.monotonic)) == [changed, c]


def test_stats_change_no_epoch_and_are_read_only_on_request(index):
    directory, a = Directory(index, time.monotonic), shard()
    index.membership.join(a, LONG_S)
    members = directory.current()
    index.membership.heartbeat(with_stats := dataclasses.replace(a, stats=STATS), LONG_S)
    assert index.blocks.read([], {}).epoch == members.epoch
    assert directory.current() is members
    assert list(directory.refresh().shards.values()) == [with_stats]
    assert index.membership.stats([a.name, "absent"]) == [STATS, None]
