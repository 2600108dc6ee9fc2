"""Checks a `ModelSpec` that a user has built, and names the field at fault."""

from collections.abc import Iterator

from kvcluster.errors import ModelError
from kvcluster.model.dtypes import ELEMENT_BYTES
from kvcluster.model.groups import LayerGroup
from kvcluster.model.spec import ModelSpec

_MAX_GROUPS = 256  # a storage key has one byte for the group


def require_consistent(model: ModelSpec) -> None:
    if not 0 < len(model.groups) <= _MAX_GROUPS:
        raise ModelError(f"{model.name}: groups must have from 1 to {_MAX_GROUPS} layer groups")
    if model.dtype not in ELEMENT_BYTES:
        raise ModelError(f"{model.name}: dtype must be one of {', '.join(ELEMENT_BYTES)}")
    for number, group in enumerate(model.groups):
        for problem in _problems(group, model.num_layers):
            raise ModelError(f"{model.name}: groups[{number}]: {problem}")


def _problems(group: LayerGroup, num_layers: int) -> Iterator[str]:
    if group.kind not in ("full", "window", "mla", "state"):
        yield f"kind must be full, window, mla or state, not {group.kind!r}"
    layers = list(group.layers)
    if not layers or layers != sorted(set(layers) & set(range(num_layers))):
        yield f"layers must ascend within the model's {num_layers}, counted from 0"
    if (group.kind == "window") != (group.window is not None and group.window > 0):
        yield "a window group, and no other, needs a window of at least 1"
    if not group.opaque:
        yield from _shape_problems(group)


def _shape_problems(group: LayerGroup) -> Iterator[str]:
    if (group.kind == "state") != bool(group.states):
        yield "a state group, and no other, needs states"
    if (
        group.kind in ("full", "window")
        and min(group.kv_heads, group.head_dim, group.v_head_dim) < 1
    ):
        yield "kv_heads, head_dim and v_head_dim must each be at least 1"
    if group.kind == "mla" and (group.kv_heads != 1 or group.head_dim < 1):
        yield "an mla group has one KV head, whose head_dim is the latent's width"
    roles = [each.role for each in group.states]
    if roles != sorted(roles) or not set(roles) <= {"conv", "temporal"}:
        yield "each state's role must be conv or temporal, with the conv states first"
    for state in group.states:
        if not state.shape or sum(units * rows for units, rows in state.parts) != state.shape[0]:
            yield f"the parts of a {state.role} state must add up to the first axis of its shape"
