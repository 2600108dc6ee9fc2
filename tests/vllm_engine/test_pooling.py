"""Embedding models, of which only some can resume from a prefix."""

import pytest

from tests.vllm_engine.engines import BLOCK, forget, settle
from tests.vllm_engine.families import FAMILIES
from tests.vllm_engine.models import fresh_prompt


def embed(llm, prompt):
    (output,) = llm.embed({"prompt_token_ids": prompt}, use_tqdm=False)
    settle(llm)
    return output.num_cached_tokens, output.outputs.embedding


@pytest.mark.parametrize(("family", "hit"), [("mean_pooling", 0), ("last_pooling", 2 * BLOCK)])
def test_one_text_twice_gives_the_same_vector(two_nodes, start, tmp_path, family, hit):
    model, settings = FAMILIES[family].write(tmp_path)
    with two_nodes():
        engine, prompt = start(model, "a", 0, settings), fresh_prompt(2 * BLOCK + 5)
        _, first = engine.call(embed, prompt)
        engine.call(forget)
        assert engine.call(embed, prompt) == (hit, pytest.approx(first, abs=1e-5))
        assert engine.call(embed, [5, *prompt[1:]])[1] != pytest.approx(first, abs=1e-5)
