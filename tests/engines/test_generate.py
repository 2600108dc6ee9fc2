import pytest
import torch
from transformers import GenerationConfig

from kvcluster import Hit, KVClusterError, Request
from kvcluster.engines.transformers import Reuse
from kvcluster.engines.transformers.caches import CacheContents
from tests.builders import BLOCK, TINY_PAGE_BYTES, eventually
from tests.engines.models import (
    CONFIGS,
    EXACT,
    assert_identical,
    assert_resumed,
    build_model,
    cache_bytes,
    fresh_prompt,
)


@pytest.mark.parametrize("kind", CONFIGS)
def test_another_node_resumes_from_the_same_bytes(cluster, attached, kind):
    model, ids = build_model(kind), fresh_prompt(3 * BLOCK + 5)
    a, b = attached(model), attached(build_model(kind), node=1)
    plain = model.generate(ids, **EXACT)
    assert_identical(a.generate(ids, **EXACT), plain)
    assert a.last_reuse == Reuse()
    assert cluster.lookup(Request(ids[0])).tokens == 3 * BLOCK

    ours = b.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **EXACT)

    assert b.last_reuse == Reuse(tokens=3 * BLOCK, pulled_bytes={"tcp": 3 * TINY_PAGE_BYTES})
    assert_resumed(ours, plain, 3 * BLOCK)


@pytest.mark.gpu
def test_a_model_on_a_gpu_resumes_from_the_same_bytes(attached):
    model, ids = build_model().cuda(), fresh_prompt(2 * BLOCK + 5).cuda()
    a, b = attached(model), attached(model, node=1)
    plain = a.generate(ids, **EXACT)
    assert_resumed(b.generate(ids, **EXACT), plain, 2 * BLOCK)
    assert b.last_reuse.tokens == 2 * BLOCK


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK])
def test_a_repeated_prompt_computes_at_least_its_last_token(attached, length):
    model, ids = build_model(), fresh_prompt(length)
    cached, reusable = attached(model), (length - 1) // BLOCK * BLOCK
    cached.generate(ids, **EXACT)
    assert_resumed(cached.generate(ids, **EXACT), model.generate(ids, **EXACT), reusable)
    assert cached.last_reuse == Reuse(tokens=reusable)


@pytest.mark.parametrize(("generated", "blocks"), [(BLOCK, 1), (BLOCK + 1, 2)])
def test_the_next_turn_reuses_every_generated_token_that_has_kv(attached, generated, blocks):
    cached = attached(build_model())
    first = cached.generate(fresh_prompt(BLOCK), **EXACT | {"max_new_tokens": generated})
    second = cached.generate(torch.cat([first.sequences, fresh_prompt(5)], 1), **EXACT)
    assert cached.last_reuse.tokens == blocks * BLOCK
    assert cache_bytes(second, blocks * BLOCK) == cache_bytes(first, blocks * BLOCK)


def test_only_equal_salts_share(attached):
    cached, ids = attached(build_model()), fresh_prompt(BLOCK + 1)
    for salt, reused in [("a", 0), ("b", 0), (None, 0), (7, 0), (7, 0), ("a", BLOCK)]:
        assert cached.generate(ids, salt=salt, max_new_tokens=1).shape == (1, BLOCK + 2)
        assert cached.last_reuse.tokens == reused
    assert cached.stats()["uncacheable.salt"] == 2


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"past_key_values": None, "use_cache": True, "output_attentions": False},
    ],
    ids=str,
)
def test_decoding_options_keep_their_output_on_a_miss_and_on_a_hit(attached, options):
    model, ids = build_model(), fresh_prompt(2 * BLOCK + 14)
    cached, outputs = attached(model), []
    for generate in (model.generate, cached.generate, cached.generate):
        torch.manual_seed(1)
        outputs.append(generate(ids, **EXACT, **options))
    assert_identical(outputs[1], outputs[0])
    assert_resumed(outputs[2], outputs[0], 2 * BLOCK)
    assert cached.last_reuse == Reuse(tokens=2 * BLOCK)


def test_a_generation_config_is_read_too(attached):
    model, ids = build_model(), fresh_prompt(BLOCK + 1)
    cached, config = attached(model), GenerationConfig(num_beams=2, **EXACT)
    cached.generate(ids, config)
    assert_resumed(cached.generate(ids, config), model.generate(ids, config), BLOCK)
    assert cached.last_reuse.tokens == BLOCK


def test_a_failed_load_gives_the_output_of_no_cache(attached, monkeypatch):
    model, ids = build_model(), fresh_prompt(2 * BLOCK + 1)
    cached = attached(model)
    cached.generate(ids, **EXACT)

    def run_out_of_memory(*arguments):
        raise MemoryError

    monkeypatch.setattr(CacheContents, "make_room", run_out_of_memory)
    assert_identical(cached.generate(ids, **EXACT), model.generate(ids, **EXACT))
    assert cached.last_reuse == Reuse()
    assert cached.stats()["failed_loads.engine"] == 1


def test_a_page_that_is_lost_before_it_is_read_gives_the_output_of_no_cache(attached, monkeypatch):
    model, ids = build_model(), fresh_prompt(2 * BLOCK + 1)
    cached = attached(model)
    cached.generate(ids, **EXACT)
    monkeypatch.setattr(Hit, "read", lambda hit, kv: 0)
    assert_identical(cached.generate(ids, **EXACT), model.generate(ids, **EXACT))
    assert cached.last_reuse == Reuse()


def test_closing_leaves_the_registry_and_generate_still_works(cluster, attached):
    model, ids = build_model(), fresh_prompt(BLOCK + 1)
    cached = attached(model, weights="to be closed")
    cached.generate(ids, **EXACT)
    cached.close()
    eventually(lambda: "to be closed" not in [w["weights"] for w in cluster.status()["workers"]])
    assert_identical(cached.generate(ids, **EXACT), model.generate(ids, **EXACT))
    assert cached.stats()["saved_tokens"] == BLOCK
    assert cached.last_reuse.reason == "closed"


def test_mistakes_are_named(attached):
    with pytest.raises(KVClusterError, match="loaded transformers model"):
        attached("gpt2")
    with pytest.raises(KVClusterError, match="weights must be"):
        attached(build_model(), weights="")
    with pytest.raises(ValueError, match="no_such_option"):
        attached(build_model()).generate(fresh_prompt(4), no_such_option=1)
