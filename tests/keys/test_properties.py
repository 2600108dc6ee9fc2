import copy
import dataclasses
import itertools

from hypothesis import given
from hypothesis import strategies as st

from kvcluster import Request
from kvcluster.keys.encoder import RequestEncoder
from kvcluster.keys.hasher import BlockHasher
from tests.keys import reference
from tests.keys.vectors import FIELDS, NAMESPACE, build, keys

PLACEHOLDER = 999
words = st.text("ab", min_size=1, max_size=2)
lookaheads = st.sampled_from([0, 1, 3, 6])


def items_of(owners, ids):
    """`owners` gives each position's item, or None for text."""
    runs, position = {}, 0
    for owner, group in itertools.groupby(owners):
        length = len(list(group))
        runs.setdefault(owner, []).append((position, length))
        position += length
    return [{"id": ids[owner], "runs": each} for owner, each in runs.items() if owner is not None]


@st.composite
def requests(draw):
    """Two items, whose runs may interleave, and embeddings, which may lie over them."""
    owners = draw(st.lists(st.sampled_from([None, None, 0, 1]), min_size=4, max_size=20))
    rng = draw(st.randoms(use_true_random=True))
    start, stop = sorted(rng.choices(range(len(owners) + 1), k=2))
    rows = [rng.randbytes(4).hex() for _ in range(start, stop)]
    return {
        "tokens": [rng.randrange(998) if owner is None else PLACEHOLDER for owner in owners],
        "media": items_of(owners, [draw(words), draw(words)]),
        "lora": draw(st.none() | words),
        "salt": draw(st.none() | words),
        "embeddings": [{"start": start, "dtype": "float16", "rows": rows}] if rows else [],
    }


def edits(plain):
    """Every change of one input: the path to it, its new value, and the first position affected."""
    for name in "lora", "salt":
        yield [name], "other", 0
    for position, token in enumerate(plain["tokens"]):
        if token != PLACEHOLDER:
            yield ["tokens", position], token + 1, position
    for number, item in enumerate(plain["media"]):
        yield ["media", number, "id"], "other", item["runs"][0][0]
    for span in plain["embeddings"]:
        rows, start = span["rows"], span["start"]
        yield ["embeddings", 0, "dtype"], "float32", start
        yield ["embeddings", 0, "rows"], [row * 2 for row in rows], start
        yield ["embeddings"], [], start
        for n, row in enumerate(rows):
            yield ["embeddings", 0, "rows", n], f"{int(row, 16) ^ 1:08x}", start + n
            if n:
                yield ["embeddings", 0, "rows"], rows[:n], start + n


def edited(plain, path, value):
    target = result = copy.deepcopy(plain)
    for step in path[:-1]:
        target = target[step]
    target[path[-1]] = value
    return result


def assert_differ_from(position, one, other):
    same = [a == b for a, b in zip(keys(build(one)), keys(build(other)), strict=True)]
    assert same == [block < position // 4 for block in range(len(one["tokens"]) // 4)]


@given(requests())
def test_keys_follow_the_documented_format(plain):
    assert keys(build(plain)) == reference.block_hashes(FIELDS, plain)


@given(requests())
def test_any_one_input_changes_keys_from_its_first_block_on(plain):
    for path, value, position in edits(plain):
        assert_differ_from(position, plain, edited(plain, path, value))


def test_a_length_counts_from_the_items_start_and_a_moved_run_from_where_it_was():
    def with_runs(*runs):
        return {"tokens": [5] * 24, "media": [{"id": "a", "runs": runs}]}

    assert_differ_from(5, with_runs((5, 2), (13, 2)), with_runs((5, 2), (13, 3)))
    assert_differ_from(13, with_runs((5, 2), (13, 2)), with_runs((5, 2), (17, 2)))


def test_no_two_ways_to_share_positions_between_items_have_one_key():
    layouts = list(itertools.product([None, 0, 1], repeat=8))
    last_keys = {
        keys(build({"tokens": [5] * 8, "media": items_of(owners, "ab")}))[-1] for owners in layouts
    }
    assert len(last_keys) == len(layouts)


@given(words, words)
def test_no_field_stands_in_for_another(x, y):
    """Joined texts, and texts that spell out another field's encoding, are tried too."""
    names = [f.name for f in dataclasses.fields(NAMESPACE) if f.type is str]
    places = [*names, "salt", "lora", "id"]
    blank = dataclasses.replace(NAMESPACE, **dict.fromkeys(names, ""))
    cases = [{place: x + y} for place in places]
    cases += [{one: x, other: y} for one, other in itertools.combinations(places, 2)]
    cases.append({"salt": x + reference.field(34, y).decode()})
    cases.append({"lora": x + reference.field(65, reference.numbers(0, 1) + y.encode()).decode()})

    def key(case):
        plain = {name: case.get(name) for name in ("salt", "lora")} | {"tokens": [1, 2, 3, 4]}
        plain["media"] = [{"id": case["id"], "runs": [(0, 1)]}] if "id" in case else []
        changes = {name: case[name] for name in names if name in case}
        return keys(build(plain), dataclasses.replace(blank, **changes))[0]

    assert len(set(map(key, cases))) == len(cases)


@given(requests(), st.randoms(use_true_random=True))
def test_splitting_and_reordering_runs_items_and_spans_changes_nothing(plain, rng):
    def shuffled(values):
        return rng.sample(values, len(values))

    media = [
        item | {"runs": shuffled([(s + n, 1) for s, length in item["runs"] for n in range(length)])}
        for item in plain["media"]
    ]
    spans = [
        span | {"start": position, "rows": [row]}
        for span in plain["embeddings"]
        for position, row in enumerate(span["rows"], span["start"])
    ]
    split = plain | {"media": shuffled(media), "embeddings": shuffled(spans)}
    assert keys(build(split)) == keys(build(plain))


@given(requests(), st.lists(st.integers(0, 30), min_size=1, max_size=5).map(sorted), lookaheads)
def test_hashing_in_pieces_equals_hashing_whole(plain, cuts, lookahead):
    tokens = [*plain["tokens"], *range(7)]
    namespace = dataclasses.replace(NAMESPACE, lookahead=lookahead)
    first = build(plain | {"tokens": tokens[: cuts[0]]})
    stream = BlockHasher(namespace).stream(first, len(plain["tokens"]))
    hashes = list(stream.hashes)
    for start, stop in itertools.pairwise([*cuts, None]):
        hashes += stream.extend(tokens[start:stop])
    assert [each.hex() for each in hashes] == keys(build(plain | {"tokens": tokens}), namespace)
    assert (stream.hashes, stream.num_tokens) == (hashes, len(tokens))


@given(requests(), st.integers(0, 20), st.integers(0, 20))
def test_a_slice_has_that_slice_of_the_key_tokens(plain, start, stop):
    encoder, tokens = RequestEncoder(NAMESPACE, build(plain)), plain["tokens"]
    whole = encoder.key_tokens(tokens).tolist()
    assert encoder.key_tokens(tokens[start:stop], start).tolist() == whole[start:stop]


def test_key_tokens_count_on_across_runs():
    plain = {"tokens": [7, 999, 999, 8, 999, 999], "media": [{"id": "a", "runs": [(1, 2), (4, 2)]}]}
    key_tokens = RequestEncoder(NAMESPACE, build(plain)).key_tokens(plain["tokens"])
    assert key_tokens.tolist() == [7, 1000, 1001, 8, 1002, 1003]


def test_a_negative_placeholder_is_keyed_like_any_other():
    media = build({"tokens": [], "media": [{"id": "a", "runs": [(1, 2)]}]}).media
    negative, usual = (keys(Request([1, t, t, 2], media=media)) for t in (-200, PLACEHOLDER))
    assert negative == usual


@given(requests(), lookaheads)
def test_look_ahead_keys_are_as_documented(plain, lookahead):
    namespace = dataclasses.replace(NAMESPACE, lookahead=lookahead)
    expected = reference.block_hashes(FIELDS | {"lookahead": lookahead}, plain)
    assert keys(build(plain), namespace) == expected


def test_a_key_covers_its_look_ahead_and_no_more():
    hasher = BlockHasher(dataclasses.replace(NAMESPACE, lookahead=2))

    def first_key(*after):
        return hasher.hash(Request([1, 2, 3, 4, *after])).first(1)

    assert first_key(5, 6, 7) == first_key(5, 6, 8) == first_key(5, 6) != first_key(5, 7)
    assert hasher.hash(Request([1, 2, 3, 4, 5])).num_loadable_blocks == 0
