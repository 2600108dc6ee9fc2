import itertools
import re
from dataclasses import replace

import pytest
import torch

from kvcluster.errors import PoolError
from kvcluster.pool.buffer import PoolBuffer
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.pool.layout import PageLayout
from kvcluster.pool.specs import MambaSpec, MHASpec, MLASpec, OpaqueSpec, StateShape
from tests.builders import full, mla, model_with, recurrent, windowed

MIB = 1 << 20
MHA = MHASpec(name="mha", layers=2, heads=2, head_dim=8, v_head_dim=8, dtype="bfloat16")
MLA = MLASpec(name="mla", layers=2, kv_lora_rank=16, qk_rope_head_dim=8, dtype="bfloat16")
MAMBA = MambaSpec(
    name="mamba",
    layers=2,
    conv=(StateShape((4, 6), "bfloat16"),),
    temporal=(StateShape((2, 4, 4), "float32"),),
)
UNEQUAL = replace(MHA, name="unequal", v_head_dim=3, dtype="float32")
OPAQUE = OpaqueSpec(name="opaque", layers=3, shape=(5, 7))
KINDS = [MHA, MLA, MAMBA, UNEQUAL, OPAQUE]


def chained(*specs):
    directions = ["up", *["float"] * (len(specs) - 2), "down"]
    return [replace(spec, grows=grows) for spec, grows in zip(specs, directions, strict=True)]


def written(buffer):
    return buffer.raw.nonzero().flatten().tolist()


def test_the_worked_example():
    bands = PoolGeometry.of(chained(MHA, MAMBA, MLA), MIB, 1).bands
    assert [band.spec.entry_bytes for band in bands] == [128, 352, 96]
    assert [band.max_slots for band in bands] == [8192, 2978, 10922]
    assert [band.min_slot_index for band in bands] == [3, 1, 4]
    big = replace(MHA, name="big", layers=8, heads=4, head_dim=32, v_head_dim=32)
    assert PoolGeometry.of(chained(MHA, big, MAMBA), MIB, 4).floor_bytes == 16384
    with pytest.raises(PoolError, match=r"no room.*4096 bytes"):
        PoolGeometry.of(chained(MHA, MAMBA), 2048, 16)


@pytest.mark.parametrize("page_size", [1, 4, 16])
@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_geometry_depends_on_neither_order_nor_direction(count, page_size):
    for kinds in itertools.permutations(KINDS, count):
        geometry = PoolGeometry.of(chained(*kinds), MIB, page_size)
        sizes = {spec: 1 if spec in (MAMBA, OPAQUE) else page_size for spec in kinds}
        padding = max(size * spec.entry_bytes for spec, size in sizes.items() if spec != MAMBA)
        floor = max(padding, *(spec.entry_bytes for spec in kinds))
        assert (geometry.floor_bytes, geometry.buffer_bytes) == (floor, MIB + padding)
        for spec, size in sizes.items():
            band, entry = geometry.band(spec.name), spec.entry_bytes
            assert (band.max_slots, band.min_slot_index) == (MIB // entry, -(-floor // entry))
            assert band.pages == range(-(-floor // (size * entry)), MIB // (size * entry))


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_the_chain_is_up_then_the_floats_as_given_then_down(count):
    up, *_, down = specs = chained(*KINDS[:count])
    for given in itertools.permutations(specs):
        geometry = PoolGeometry.of(given, MIB, 4)
        floats = [spec for spec in given if spec.grows == "float"]
        assert [geometry.bands[n].spec for n in geometry.chain] == [up, *floats, down]
        assert tuple(band.spec for band in geometry.bands) == given


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_a_pool_needs_exactly_one_of_each_end(count):
    for directions in itertools.product(["up", "down", "float"], repeat=count):
        specs = [replace(s, grows=d) for s, d in zip(KINDS, directions, strict=False)]
        if broken := [end for end in ("up", "down") if directions.count(end) != 1]:
            with pytest.raises(PoolError, match=f"exactly one sub-pool must grow {broken[0]}"):
                PoolGeometry.of(specs, MIB, 1)
        else:
            assert len(PoolGeometry.of(specs, MIB, 1).chain) == count


class EndOnly(MHASpec):
    directions = ("up", "down")


@pytest.mark.parametrize(
    ("build", "rule"),
    [
        (lambda: PoolGeometry.of([], MIB, 1), "two or more"),
        (lambda: PoolGeometry.of([MHA], MIB, 1), "use single_band"),
        (lambda: PoolGeometry.of(chained(MHA, MLA, MHA), MIB, 1), "unique, and 'mha'"),
        (lambda: PoolGeometry.of(chained(MHA, MLA), MIB, 0), "page_size must be at least 1"),
        (lambda: PoolGeometry.single_band(MHA, MIB, 1).band("x"), "no sub-pool named 'x'"),
        (lambda: replace(MHA, grows="left"), "one of up, down, float"),
        (lambda: replace(MAMBA, conv=(), temporal=()), "at least one tensor"),
        (lambda: replace(MLA, dtype="int3"), "unknown dtype"),
        (lambda: replace(MLA, layers=0), "layers must be"),
        (
            lambda: EndOnly(
                name="a", grows="float", layers=1, heads=1, head_dim=1, v_head_dim=1, dtype="uint8"
            ),
            "one of up, down for EndOnly",
        ),
    ],
)
def test_an_error_says_which_rule_broke(build, rule):
    with pytest.raises(PoolError, match=rule):
        build()


def test_a_model_keeps_its_group_order_and_learns_the_exact_size_needed():
    layout = PageLayout.of(model_with(recurrent(0), windowed(1), full(2), mla(3)), 16)
    with pytest.raises(PoolError, match="no room") as error:
        PoolGeometry.within(layout, 100)
    needed = int(re.search(r"at least (\d+) bytes", str(error.value))[1])
    with pytest.raises(PoolError, match="no room"):
        PoolGeometry.within(layout, needed - 1)
    geometry = PoolGeometry.within(layout, needed)
    assert (geometry.buffer_bytes, geometry.chain) == (needed, (2, 1, 3, 0))
    assert [band.page_bytes for band in geometry.bands] == list(map(layout.page_bytes, range(4)))


@pytest.mark.parametrize("count", [3, 4, 5])
@pytest.mark.parametrize("spec", KINDS, ids=lambda spec: spec.name)
def test_a_floats_planes_tile_its_last_page(spec, count):
    first, *rest = [kind for kind in KINDS if kind != spec][: count - 1]
    buffer = PoolBuffer(PoolGeometry.of(chained(first, spec, *rest), 10_001, 4))
    band = buffer.geometry.band(spec.name)
    start = stop = band.pages[-1] * band.page_bytes
    for view, plane in zip(buffer.paged(spec.name), spec.planes, strict=True):
        view[-1].view(torch.uint8).fill_(7)
        stop += band.page_size * plane.entry_bytes
        assert written(buffer) == list(range(start, stop))
    assert stop - start == band.page_bytes


def test_mla_rows_span_every_page():
    buffer = PoolBuffer(PoolGeometry.of(chained(MHA, MLA, MAMBA), 10 * 384, 4))
    rows = buffer.mla_rows("mla", 1)
    assert rows.shape == (10 * 2 * 4, 1, 24)
    rows[buffer.row_of("mla", 38)] = -1.2345
    start = 9 * 384 + (4 + 2) * 48
    assert written(buffer) == list(range(start, start + 48))


@pytest.mark.parametrize(("tensor", "start", "size"), [(0, 48, 48), (1, 96 + 128, 128)])
def test_each_state_tensor_has_its_own_dtype(tensor, start, size):
    buffer = PoolBuffer(PoolGeometry.of(chained(MHA, MAMBA, MLA), 3521, 4))
    conv, temporal = views = buffer.states("mamba")
    assert (conv.shape, conv.dtype) == ((2, 10, 4, 6), torch.bfloat16)
    assert (temporal.shape, temporal.dtype) == ((2, 10, 2, 4, 4), torch.float32)
    views[tensor][1, 9] = -1.2345
    assert written(buffer) == list(range(9 * 352 + start, 9 * 352 + start + size))


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"]
)
def test_every_bit_pattern_reads_back(dtype):
    buffer = PoolBuffer(PoolGeometry.of(chained(MLA, replace(MHA, dtype=dtype), MAMBA), MIB, 4))
    _, values = buffer.mha_rows("mha", 1)
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(256, values.view(torch.uint8).shape, generator=generator).to(torch.uint8)
    values.copy_(bits.view(getattr(torch, dtype)))
    assert torch.equal(buffer.mha_rows("mha", 1)[1].view(torch.uint8), bits)
    assert torch.equal(buffer.paged("mha")[3][0].view(torch.uint8), bits[:4])


def test_a_view_that_cannot_exist_is_refused():
    odd = replace(MAMBA, layers=1, conv=(StateShape((3,), "bfloat16"),))
    buffer = PoolBuffer(PoolGeometry.of(chained(UNEQUAL, odd), MIB, 4))
    for view, reason in [
        (lambda: buffer.states("mamba"), "multiples of 4"),
        (lambda: buffer.mha_rows("unequal", 0), "unequal K and V"),
        (lambda: buffer.mha_rows("unequal", 2), "no layer 2"),
        (lambda: buffer.mla_rows("mamba", 0), "is for MLASpec"),
    ]:
        with pytest.raises(PoolError, match=reason):
            view()
