import copy
import threading

import pytest
import torch

from kvcluster.client.layer_load import LayerLoad
from kvcluster.client.saving import Saving
from kvcluster.engines.transformers import Reuse
from tests.builders import BLOCK
from tests.engines.hybrid_models import assert_same_output, build_hybrid
from tests.engines.models import EXACT, assert_resumed, build_model, cache_of, fresh_prompt
from tests.engines.vision_models import build_vision_model, inputs_for, text


class Streamer:
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def before_layer_one_lands(monkeypatch, action):
    """Holds layer 1's copy back until the model has computed layer 0 and waits for it."""
    start, wait, asked = LayerLoad.__init__, LayerLoad.wait, threading.Event()

    def gated(load, tokens, num_layers, gpu, land):
        def land_late(layer):
            if layer == 1:
                assert asked.wait(30)
                action()
            return land(layer)

        start(load, tokens, num_layers, gpu, land_late)

    def announce(load, layer):
        if layer >= 1:
            asked.set()
        return wait(load, layer)

    monkeypatch.setattr(LayerLoad, "__init__", gated)
    monkeypatch.setattr(LayerLoad, "wait", announce)


@pytest.mark.parametrize("kind", ["gemma3_text", "deepseek_v3", "qwen3_next", "falcon_h1"])
def test_compute_starts_before_later_layers_land(pair, monkeypatch, kind):
    model, ids, landed = build_hybrid(kind), fresh_prompt(3 * BLOCK + 2), []
    _, a, b = pair(model, layer_wise=True)
    a.generate(ids, **EXACT)
    before_layer_one_lands(monkeypatch, lambda: landed.append(1))
    with torch.inference_mode():
        assert_same_output(b.generate(ids, **EXACT), model.generate(ids, **EXACT))
    assert (landed, b.last_reuse.tokens) == ([1], 3 * BLOCK)


@pytest.mark.parametrize("more", [0, 2 * BLOCK], ids=["in generate", "before a boundary"])
@pytest.mark.parametrize("kind", ["gemma3_text", "deepseek_v3", "bamba"])
def test_a_layer_that_fails_starts_the_call_over_unseen(pair, monkeypatch, kind, more):
    model, ids = build_hybrid(kind), fresh_prompt(3 * BLOCK + 2 + more)
    cluster, a, b = pair(model, layer_wise=True)
    a.generate(ids[:, : 3 * BLOCK + 2], **EXACT)
    weights = a.last_reuse.weights

    def run(engine):
        torch.manual_seed(1)
        streamer = Streamer()
        return engine.generate(ids, **EXACT, do_sample=True, streamer=streamer), streamer.seen

    with monkeypatch.context() as patch:
        before_layer_one_lands(patch, lambda: cluster.invalidate(weights=weights))
        (ours, streamed), (plain, expected) = run(b), run(model)

    assert_same_output(ours, plain)
    assert streamed == expected
    assert b.last_reuse == Reuse()
    assert b.stats()["failed_loads.lease"] == 1
    assert not {"loaded_tokens", "saved_tokens"} & b.stats().keys()
    assert cluster.leases(0) == cluster.leases(1) == 0


def test_what_is_saved_after_a_failed_layer_is_the_second_attempt(pair, monkeypatch):
    model, ids = build_hybrid("bamba"), fresh_prompt(4 * BLOCK + 2)
    _, a, b = pair(model, layer_wise=True)
    a.generate(ids[:, : 2 * BLOCK + 2], **EXACT)
    with monkeypatch.context() as patch:
        patch.setattr(LayerLoad, "wait", lambda load, layer: layer == 0)
        b.generate(ids, **EXACT)
    assert b.last_reuse == Reuse()
    assert_same_output(a.generate(ids, **EXACT), model.generate(ids, **EXACT))
    assert a.last_reuse.tokens == 4 * BLOCK


def test_each_layer_is_saved_before_the_next_is_computed(attached, monkeypatch):
    model, ids, events = build_model(), fresh_prompt(2 * BLOCK + 1), []
    cached, mlp = attached(model, layer_wise=True), type(model.model.layers[0].mlp)
    for owner, name in ((Saving, "write"), (mlp, "forward")):

        def noting(*arguments, name=name, original=getattr(owner, name)):  # noqa: B008
            events.append(name)
            return original(*arguments)

        monkeypatch.setattr(owner, name, noting)
    output = cached.generate(ids, **EXACT)
    assert events[:4] == ["forward", "write", "forward", "write"]
    assert copy.deepcopy(cache_of(output)).get_seq_length() == 2 * BLOCK + 4
    assert_resumed(cached.generate(ids, **EXACT), output, 2 * BLOCK)
    assert cached.last_reuse.tokens == 2 * BLOCK


@pytest.mark.parametrize("kind", ["idefics3", "llava", "qwen2_vl", "qwen3_vl"])
def test_images_are_computed_on_either_side_of_a_pause(attached, kind):
    model, start = build_vision_model(kind), [text(3), 1, text(BLOCK)]
    cached = attached(model, layer_wise=True)
    for rest, expected in [([2, text(2)], 0), ([3, text(BLOCK)], 2 * BLOCK), ([2, text(1)], 35)]:
        inputs = inputs_for(kind, *start, *rest)
        assert_resumed(cached.generate(**inputs, **EXACT), model.generate(**inputs, **EXACT), 0)
        assert cached.last_reuse.tokens == expected
    assert not [name for name in cached.stats() if name.startswith("failed")]
