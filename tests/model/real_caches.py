"""What transformers really caches, and what a spec says it does, in one comparable form."""

import copy

import torch
from transformers import AutoConfig, AutoModel, DynamicCache


def load_config(raw):
    return AutoConfig.for_model(**copy.deepcopy(raw))


def real_cache(config):
    """Runs the language model on the meta device, where any width is free."""
    text = config.get_text_config()
    with torch.device("meta"):
        model = AutoModel.from_config(
            text, dtype=torch.bfloat16, experts_implementation="batched_mm"
        )
    cache = DynamicCache(config=text)
    with torch.no_grad():
        model.eval()(
            torch.zeros(1, 3, dtype=torch.long, device="meta"), cache=cache, use_cache=True
        )
    found = {}
    for position, layer in enumerate(cache.layers):
        window = getattr(layer, "sliding_window", None)
        held = [
            (name, window, tensor.shape[1], tensor.shape[3])
            for name in ("keys", "values")
            if (tensor := getattr(layer, name, None)) is not None
        ]
        held += [
            ("indexer", tensor.shape[-1])
            for tensor in getattr(layer, "compressed_states", {}).values()
            if tensor is not None
        ]
        for role, name in (("conv", "conv_states"), ("temporal", "recurrent_states")):
            held += [
                (role, tuple(tensor.shape[1:]), str(tensor.dtype).removeprefix("torch."))
                for tensor in getattr(layer, name, {}).values()
                if tensor is not None
            ]
        if held:
            found[position] = held
    return found


def described_cache(spec):
    found = {}
    for group in spec.groups:
        if group.kind == "state":
            held = [(each.role, each.shape, each.dtype) for each in group.states]
        elif group.indexer:
            held = [("indexer", group.head_dim)]
        else:
            held = [
                ("keys", group.window, group.kv_heads, group.head_dim),
                ("values", group.window, group.kv_heads, group.v_head_dim),
            ]
        for position in group.layers:
            found.setdefault(position, []).extend(held)
    return found
