import logging

import peft
import pytest
import torch

from kvcluster import Request
from kvcluster.engines.transformers import splicing
from kvcluster.engines.transformers.blend_options import FAMILIES, ROPE_TYPES
from kvcluster.engines.transformers.caches import CACHE_ARGUMENT
from kvcluster.errors import ConfigError
from tests.builders import BLOCK
from tests.engines.models import EXACT, assert_identical, build_model, cache_of, fresh_prompt
from tests.engines.vision_models import build_vision_model, inputs_for, text

FAMILY_FIELDS = {
    "granite": {"embedding_multiplier": 3.0},
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 2},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
ROPE_FIELDS = {
    "linear": {"factor": 4.0},
    "llama3": _SCALED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": _SCALED,
    "dynamic": {"factor": 4.0},
    "longrope": _SCALED
    | {
        "short_factor": [1.0] * 4,
        "long_factor": [2.0] * 4,
        "original_max_position_embeddings": 512,
    },
}


def model_of(family="llama", rope="default", **changes):
    fields = {"model_type": family, "num_hidden_layers": 4, "pad_token_id": None}
    fields["rope_parameters"] = {
        "rope_type": rope,
        "rope_theta": 100.0,
        **ROPE_FIELDS.get(rope, {}),
    }
    fields |= {"max_position_embeddings": 256} if rope in ("llama3", "yarn") else {}
    return build_model(dtype=torch.float32, **fields | FAMILY_FIELDS.get(family, {}) | changes)


def prompt_of(*documents, lead=5):
    """A gap, the documents with two tokens after each, and a question."""
    pieces, spans = [fresh_prompt(lead)], []
    for document in documents:
        spans.append((sum(each.shape[1] for each in pieces), document.shape[1]))
        pieces += [document, fresh_prompt(2)]
    return torch.cat([*pieces, fresh_prompt(6)], 1), spans


def three_documents():
    """Six whole blocks, and two tails."""
    return [fresh_prompt(2 * BLOCK + tail) for tail in (0, 3, 7)]


def layer_kv(output, layer, span):
    held = cache_of(output).layers[layer]
    return torch.stack([held.keys, held.values])[:, :, :, span]


def assert_exact(ours, plain):
    assert torch.equal(ours.sequences, plain.sequences)
    torch.testing.assert_close(ours.logits, plain.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "rope"),
    [*((each, "default") for each in FAMILIES), *(("llama", each) for each in ROPE_TYPES[1:])],
)
def test_moved_keys_are_the_models_own_and_recomputing_all_is_exact(pair, family, rope):
    model = model_of(family, rope)
    _, a, b = pair(model)
    documents = three_documents()
    ids, spans = prompt_of(*documents)
    assert_exact(
        a.generate(ids, documents=spans, recompute=1, **EXACT), model.generate(ids, **EXACT)
    )
    assert a.stats()["blend.recomputed_tokens"] == 6 * BLOCK

    ours = b.generate(ids, documents=spans, recompute=0, **EXACT)
    assert b.last_reuse.blended_tokens == 6 * BLOCK
    start, positions = spans[-1][0], torch.arange(2 * BLOCK)[None]
    with torch.no_grad():
        alone = model(documents[-1][:, : 2 * BLOCK], position_ids=start + positions, use_cache=True)
    for layer in range(4):
        torch.testing.assert_close(
            layer_kv(ours, layer, slice(start, start + 2 * BLOCK)),
            layer_kv(alone, layer, slice(None)),
            atol=2e-4,
            rtol=0,
        )


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_recomputing_all_is_exact_over_several_passes(pair, monkeypatch, attention, options):
    monkeypatch.setattr(splicing, "_ROWS", 23)
    model = model_of()
    model.set_attn_implementation(attention)
    _, a, _ = pair(model)
    ids, spans = prompt_of(*three_documents())
    ours = a.generate(ids, documents=spans[::-1], recompute=1, **EXACT, **options)
    assert_exact(ours, model.generate(ids, **EXACT, **options))
    assert a.stats()["blend.calls"] == 1


def test_another_node_blends_the_documents_in_a_new_order(pair):
    _, a, b = pair(model_of())
    documents = three_documents()
    for document in documents:
        a.generate(document, max_new_tokens=1)
    ids, spans = prompt_of(*documents[::-1])
    ours = b.generate(ids, documents=spans, **EXACT)
    assert b.last_reuse.blended_tokens == 6 * BLOCK - round(0.15 * 6 * BLOCK)
    assert b.last_reuse.pulled_bytes["tcp"] > 0
    assert "blend.missed_tokens" not in b.stats()
    assert_identical(ours, a.generate(ids, documents=spans, **EXACT))


def test_a_missing_or_partly_cached_document_gives_the_same_result_and_is_saved(pair):
    _, a, b = pair(model_of())
    documents = three_documents()
    a.generate(documents[0][:, :BLOCK], max_new_tokens=1)
    ids, spans = prompt_of(*documents)
    first = a.generate(ids, documents=spans, **EXACT)
    assert a.stats()["blend.missed_tokens"] == 5 * BLOCK
    assert_exact(b.generate(ids, documents=spans, **EXACT), first)
    assert "blend.missed_tokens" not in b.stats()


def test_the_tokens_whose_keys_deviate_most_are_recomputed(pair):
    model = model_of()
    _, a, _ = pair(model)
    ids, spans = prompt_of(fresh_prompt(2 * BLOCK))
    span, check = slice(spans[0][0], sum(spans[0])), splicing.CHECK_LAYER
    none, some = (a.generate(ids, documents=spans, recompute=r, **EXACT) for r in (0, 0.25))
    moved, exact = (layer_kv(each, check, span)[0] for each in (none, model.generate(ids, **EXACT)))
    worst = (moved - exact).square().sum((0, 1, 3)).topk(BLOCK // 2).indices
    changed = (layer_kv(some, 3, span) != layer_kv(none, 3, span)).any((0, 1, 2, 4))
    assert changed.nonzero().flatten().tolist() == sorted(worst.tolist())


def test_no_exact_lookup_returns_blended_kv(pair):
    model = model_of()
    cluster, a, b = pair(model)
    documents = three_documents()
    ids, spans = prompt_of(*documents, lead=0)
    blended = a.generate(ids, documents=spans, recompute=0, **EXACT | {"max_new_tokens": 2 * BLOCK})
    plain = model.generate(ids, **EXACT)
    assert not torch.allclose(blended.logits[0], plain.logits[0], atol=0.01)
    assert a.stats()["saved_tokens"] == 6 * BLOCK
    assert cluster.lookup(Request(blended.sequences[0])).tokens == 2 * BLOCK

    for prompt in (ids, torch.cat([documents[1], fresh_prompt(3)], 1)):
        ours, plain = b.generate(prompt, **EXACT), model.generate(prompt, **EXACT)
        assert (b.last_reuse.tokens, b.last_reuse.blended_tokens) == (2 * BLOCK, 0)
        assert_exact(ours, plain)
        torch.testing.assert_close(layer_kv(ours, 3, slice(None)), layer_kv(plain, 3, slice(None)))


@pytest.mark.parametrize("names_documents", [False, True])
def test_a_later_turn_on_the_blended_cache_saves_nothing(pair, names_documents):
    cluster, a, _ = pair(model_of())
    ids, spans = prompt_of(*three_documents())
    first = a.generate(ids, documents=spans, recompute=0, **EXACT)
    assert a.last_reuse.blended_tokens > 0
    turn = torch.cat([first.sequences, fresh_prompt(2 * BLOCK)], 1)
    options = {CACHE_ARGUMENT: cache_of(first), "documents": spans if names_documents else None}
    a.generate(turn, **options, **EXACT)
    assert a.last_reuse.reason == CACHE_ARGUMENT
    assert a.stats()["saved_tokens"] == 6 * BLOCK
    assert cluster.lookup(Request(turn[0])).tokens == 0


def test_an_exact_prefix_comes_before_blending(pair):
    model = model_of()
    _, a, b = pair(model)
    ids, spans = prompt_of(*three_documents())
    plain = model.generate(ids, **EXACT)
    a.generate(ids[:, : 3 * BLOCK], max_new_tokens=1)
    ours = b.generate(ids, documents=spans, recompute=0, **EXACT)
    assert b.last_reuse.tokens == 3 * BLOCK
    assert b.last_reuse.blended_tokens == 4 * BLOCK - (3 * BLOCK - spans[1][0])
    torch.testing.assert_close(*(layer_kv(each, 3, slice(3 * BLOCK)) for each in (ours, plain)))

    a.generate(ids, max_new_tokens=1)
    assert_exact(b.generate(ids, documents=spans, recompute=0, **EXACT), plain)
    assert (b.last_reuse.blended_tokens, b.last_reuse.blend_refusal) == (0, None)


@pytest.mark.parametrize(
    ("spans", "moved"),
    [([], 0), ([(3, BLOCK - 1)], 0), ([(0, 2 * BLOCK)], 0), ([(BLOCK, 2 * BLOCK)], BLOCK)],
    ids=["none", "short", "at the start", "at the end"],
)
def test_edge_spans(pair, spans, moved):
    model = model_of()
    _, a, _ = pair(model)
    ids = fresh_prompt(3 * BLOCK)
    ours = a.generate(ids, documents=spans, recompute=1, **EXACT)
    assert_exact(ours, model.generate(ids, **EXACT))
    assert a.stats().get("blend.recomputed_tokens", 0) == moved


def test_blending_goes_on_without_its_shard(pair):
    cluster, a, _ = pair(model_of())
    ids, spans = prompt_of(*three_documents())
    before = a.generate(ids, documents=spans, **EXACT)
    cluster.stop(0)
    assert_identical(a.generate(ids, documents=spans, **EXACT), before)
    assert a.stats()["blend.missed_tokens"] == 12 * BLOCK


def assert_refused(cached, model, reason, spans, *, salt=None, **inputs):
    ours = cached.generate(**inputs, documents=spans, recompute=0, salt=salt, **EXACT)
    assert_identical(ours, model.generate(**inputs, **EXACT))
    assert (cached.last_reuse.blend_refusal, cached.last_reuse.blended_tokens) == (reason, 0)
    blend_counts = {k: v for k, v in cached.stats().items() if k.startswith("blend.")}
    assert blend_counts == {f"blend.refused.{reason}": 1}


def test_a_failure_while_splicing_is_served_exactly(attached, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(splicing.Splice, "mend", run_out)
    model, (ids, spans) = build_model(), prompt_of(*three_documents())
    attached(model).generate(ids, documents=spans, max_new_tokens=1)
    ids[0, 0] = 1
    assert_refused(attached(model), model, "failed", spans, input_ids=ids)


def test_a_salt_is_served_exactly_and_shares_no_document(cluster, attached):
    model, documents = build_model(), three_documents()
    cached, (ids, spans) = attached(model), prompt_of(*documents)
    assert_refused(cached, model, "salt", spans, input_ids=ids, salt="tenant")
    assert cluster.lookup(Request(documents[1][0])).tokens == 0
    assert cluster.lookup(Request(ids[0], salt="tenant")).tokens == 7 * BLOCK


def test_a_lora_is_served_exactly(attached):
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build_model(), config).eval()
    cached, (ids, spans) = attached(model), prompt_of(*three_documents())
    assert_refused(cached, model, "lora", spans, input_ids=ids)
    with model.disable_adapter():
        cached.generate(ids, documents=spans, max_new_tokens=1)
    assert cached.last_reuse.blended_tokens > 0


def test_embeddings_are_served_exactly(attached):
    model, (ids, spans) = build_model(), prompt_of(*three_documents())
    embeddings = model.get_input_embeddings()(ids).detach()
    assert_refused(attached(model), model, "inputs_embeds", spans, inputs_embeds=embeddings)


def test_media_is_served_exactly(attached):
    model = build_vision_model("llava")
    inputs = inputs_for("llava", text(4), 1, text(3 * BLOCK))
    assert_refused(attached(model), model, "media", [(20, 2 * BLOCK)], **inputs)


@pytest.mark.parametrize(
    ("reason", "build"),
    [
        ("model.gpt2", lambda: build_model("gpt2")),
        ("model.cohere", lambda: model_of("cohere")),
        ("model.smollm3", lambda: model_of("smollm3")),
        ("rope.dynamic", lambda: model_of(rope="dynamic")),
        ("rope.longrope", lambda: model_of(rope="longrope")),
        ("layers.window", lambda: model_of("mistral", sliding_window=BLOCK)),
    ],
)
def test_a_model_that_cannot_be_rotated_is_named_once(pair, caplog, reason, build):
    model = build()
    _, a, _ = pair(model)
    ids, spans = prompt_of(*three_documents())
    with caplog.at_level(logging.WARNING, "kvcluster"):
        ours = a.generate(ids, documents=spans, recompute=0, **EXACT)
        a.generate(ids, documents=spans, max_new_tokens=1)
    assert_exact(ours, model.generate(ids, **EXACT))
    assert a.last_reuse.blend_refusal == reason
    assert caplog.text.count(f"does not support {reason},") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recompute": 0.5}, "needs documents"),
        *(
            ({"documents": [], "recompute": share}, "recompute must be")
            for share in (-0.1, 15, float("nan"), "0.5", True)
        ),
        *(({"documents": each}, "pairs") for each in (["text"], (0, 16), [(0.5, 16)], 3)),
        ({"documents": [(-1, 16)]}, r"\(-1, 16\)"),
        ({"documents": [(3, 0)]}, r"\(3, 0\)"),
        ({"documents": [(8, 16), (0, 9)]}, "overlap at token 8"),
        ({"documents": [(30, 16)]}, "reach token 46, and the prompt has 40"),
    ],
)
def test_a_mistake_names_the_argument(attached, options, message):
    with pytest.raises(ConfigError, match=message):
        attached(build_model()).generate(fresh_prompt(40), **options)
