"""Whatever shards list, in whatever order, a probe finds just that."""

import dataclasses
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcluster.index import crowds
from kvcluster.index.directory import Directory
from kvcluster.index.entries import writer_of
from kvcluster.index.interface import TierKind
from kvcluster.index.spans import Span, by_block
from kvcluster.keys.runs import block_ids
from tests.index.listing import LONG_S, TAG, Lister, chain, holders, memory_index

CHAINS = [
    chain(("system", shared), *parts)
    for shared in (0, 1, 40, 64)
    for parts in ([("a", 100)], [("b", 100)], [("a", 30), ("c", 70)])
]
_EDGES = st.integers(0, 165)
_CHANGES = st.tuples(
    st.integers(0, 1),
    st.sampled_from([TierKind.CPU_POOL, TierKind.HOST]),
    st.sampled_from(range(len(CHAINS))),
    st.builds(slice, _EDGES, _EDGES, st.sampled_from([1, 1, 7])),
    st.booleans(),
)


def reads_of(index, monkeypatch):
    """The number of fields that each round trip brings."""
    counts, read = [], index.blocks.read

    def counting(keys, only):
        answer = read(keys, only)
        counts.append(sum(map(len, answer.values)))
        return answer

    monkeypatch.setattr(index.blocks, "read", counting)
    return counts


def sampled(index, hashes):
    """Returns the holders by block, and how many blocks had to be hashed."""
    asked = []
    lazy = SimpleNamespace(
        at=lambda blocks, **_: asked.extend(blocks) or [hashes[b] for b in blocks]
    )
    _, [runs] = Directory(index, time.monotonic).probe([Span.sampling(lazy, len(hashes))])
    return by_block(runs), len(asked)


@given(st.lists(_CHANGES | st.sampled_from(["send", "fail", "repeat"]), max_size=25))
def test_a_probe_finds_exactly_what_is_listed(steps):
    index, model = memory_index(), defaultdict(set)
    shards = [Lister(index, node) for node in range(2)]
    for step in steps:
        for each in shards if isinstance(step, str) else ():
            if step == "repeat":
                each.table.repeat_all()
            writes = each.table.take(each.writer, 3)
            index.blocks.write(each.writer, writes[: 1 if step == "fail" else 3])
            each.table.put_back(writes if step == "fail" else ())
        if not isinstance(step, str):
            number, tier, which, blocks, is_stored = step
            shards[number].note(CHAINS[which], blocks, is_stored=is_stored, tier=tier)
            for block in CHAINS[which][blocks]:
                change = model[block].add if is_stored else model[block].discard
                change(shards[number].entry(tier=tier))
    for each in shards:
        each.send()
    for hashes in CHAINS:
        assert holders(index, hashes) == [model[block] for block in hashes]
    ids = sorted({each for hashes in CHAINS[6:9] for each in block_ids(hashes)})
    _, answers = Directory(index, time.monotonic).probe(list(Span.each_of(ids)))
    assert [e for runs in answers for e in by_block(runs)] == [model[each[-32:]] for each in ids]
    for each in shards:
        for tier in TierKind:
            each.table.forget(tier, TAG)
        each.send()
    assert not index.blocks.scan(b"").fields


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from(CHAINS), _EDGES), max_size=6))
def test_sampling_is_exact_where_shards_hold_whole_prefixes(saves):
    index = memory_index()
    shards = [Lister(index, node) for node in range(2)]
    for number, hashes, count in saves:
        shards[number].publish(hashes[:count])
    for hashes in CHAINS:
        assert sampled(index, hashes)[0] == holders(index, hashes)


def test_a_hit_takes_one_round_trip_and_hashes_one_block_a_run(monkeypatch):
    index, hashes = memory_index(), chain(("p", 2048))
    (a := Lister(index)).publish(hashes[:1500])
    reads = reads_of(index, monkeypatch)
    assert sampled(index, hashes) == ([{a.entry()}] * 1500 + [set()] * 548, 1 + 32 + 64)
    assert reads == [24]


def test_what_comes_and_goes_while_the_index_is_down_is_never_sent():
    a, kept = Lister(memory_index()), chain(("system", 3), ("kept", 5))
    a.publish(kept)
    for name in range(50):
        for hashes, first in ((chain((name, 70)), 0), (chain(("system", 3), (name, 70)), 3)):
            a.note(hashes, slice(first, None))
            a.note(hashes, slice(first, None), is_stored=False)
    assert len(a.table.take(a.writer, 1000)) == 1


@pytest.fixture
def crowded():
    """Each shard has a system prompt of a run and a half, and a conversation that goes on."""
    index, now = memory_index(), [0.0]
    shards = [Lister(index, node) for node in range(crowds.MIN_ENTRIES)]
    for number, each in enumerate(shards):
        each.publish(chain(("system", 96), (number, 100)))
    directory = Directory(index, lambda: now[0])
    assert len(holders(directory, chain(("system", 96)))[-1]) == len(shards)
    return SimpleNamespace(index=index, shards=shards, directory=directory, now=now)


def test_a_crowded_run_is_read_once_in_a_while(crowded, monkeypatch):
    reads, hashes = reads_of(crowded.index, monkeypatch), chain(("system", 96), (5, 100))
    expected = [{each.entry() for each in crowded.shards}] * 96 + [
        {crowded.shards[5].entry()}
    ] * 100
    assert holders(crowded.directory, hashes) == expected
    assert sum(reads) < 16
    crowded.now[0] += 1
    assert holders(crowded.directory, hashes) == expected
    assert sum(reads) > 2 * len(crowded.shards)


@pytest.mark.parametrize("is_new", [False, True], ids=["singly", "in_slots"])
def test_a_remembered_crowd_hides_no_newer_prompt(crowded, is_new):
    saver = Lister(crowded.index, 999) if is_new else crowded.shards[0]
    saver.publish(hashes := chain(("system", 96), ("newer", 100)))
    assert holders(crowded.directory, hashes)[96:] == [{saver.entry()}] * 100


def test_a_remembered_crowd_that_has_listed_everything_again_is_read_again(crowded):
    for each in crowded.shards:
        each.record = dataclasses.replace(each.record, term=1)
        each.writer = writer_of(each.record)
        crowded.index.membership.join(each.record, LONG_S)
        each.table.repeat_all()
        each.send()
    assert len(holders(crowded.directory, chain(("system", 96)))[0]) == len(crowded.shards)


def test_a_remembered_crowd_that_has_been_invalidated_is_not_reported(crowded):
    for each in crowded.shards:
        each.table.forget(TierKind.CPU_POOL, TAG)
        each.send()
    assert not any(holders(crowded.directory, chain(("system", 96))))
