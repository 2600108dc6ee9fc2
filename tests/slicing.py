"""A whole model's KV, and what each tensor-parallel rank of an engine would hold of it."""

import torch
from hypothesis import strategies as st

from kvcluster import LayerGroup, Rank, StateTensor
from kvcluster.copy.paged import empty_layers
from kvcluster.pool.parts import RankLayout

_UNITS = st.sampled_from([1, 2, 4, 8, 16])
_LENGTH = st.integers(1, 3)


@st.composite
def _state(draw, role):
    parts = tuple(draw(st.lists(st.tuples(_UNITS, _LENGTH), min_size=1, max_size=3)))
    shape = (sum(units * rows for units, rows in parts), *draw(st.lists(_LENGTH, max_size=3)))
    dtype = draw(st.sampled_from(["bfloat16", "float32"]))
    return StateTensor(role=role, shape=shape, dtype=dtype, parts=parts)


def groups():
    layers = st.sampled_from([(0,), (0, 1)])
    shared = {"layers": layers, "head_dim": _LENGTH, "v_head_dim": _LENGTH}
    states = st.tuples(_state("conv"), _state("temporal"))
    return (
        st.builds(LayerGroup, kind=st.just("full"), kv_heads=_UNITS, **shared)
        | st.builds(LayerGroup, kind=st.just("mla"), **shared)
        | st.builds(LayerGroup, kind=st.just("state"), layers=layers, states=states)
    )


def whole_kv(model, num_tokens, seed=0):
    generator = torch.Generator().manual_seed(seed)
    kv = empty_layers(RankLayout.of(model, 1, Rank()), num_tokens, None)
    for layer in kv:
        for tensor in layer:
            tensor.view(torch.uint8).random_(generator=generator)
    return kv


def share_of(whole, model, rank):
    def share(tensor, units, axis):
        count = min(units, rank.tp)
        return tensor.chunk(count, axis)[rank.tp_rank * count // rank.tp]

    def of_state(tensor, state):
        runs = tensor.split([units * rows for units, rows in state.parts])
        return torch.cat([share(run, p[0], 0) for run, p in zip(runs, state.parts, strict=True)])

    group_of = {layer: group for group in model.groups for layer in group.layers}
    return [
        tuple(map(of_state, tensors, group.states))
        if (group := group_of[layer]).states
        else tuple(share(each, group.kv_heads, 1).contiguous() for each in tensors)
        for layer, tensors in enumerate(whole)
    ]
