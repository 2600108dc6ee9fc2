import peft
import pytest

from tests.builders import BLOCK
from tests.engines.hybrid_models import assert_same_output, build_hybrid
from tests.engines.models import EXACT, fresh_prompt


@pytest.mark.parametrize("layer_wise", [False, True], ids=["whole", "layers"])
@pytest.mark.parametrize("field", ["lora", "weights"])
def test_what_a_call_was_keyed_by_invalidates_it_even_mid_generation(pair, field, layer_wise):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(build_hybrid("gemma3_text"), config).eval()
    cluster, a, b = pair(model, layer_wise)
    ids = fresh_prompt(3 * BLOCK - 2)  # generation completes a block

    def invalidate():
        return cluster.invalidate(**{field: getattr(a.last_reuse, field)})

    def reused():
        assert_same_output(b.generate(ids, **EXACT), model.generate(ids, **EXACT))
        return b.last_reuse.tokens

    def after_first_step(sequences, scores):
        if sequences.shape == ids.shape:
            invalidate()
        return scores

    with model.disable_adapter():
        assert reused() == 0
    a.generate(ids, **EXACT)
    assert reused() == 2 * BLOCK
    assert invalidate() > 0
    assert reused() == 0

    a.generate(ids, logits_processor=[after_first_step], **EXACT)
    assert invalidate() == 0
    assert [reused(), reused()] == [0, 2 * BLOCK]
    with model.disable_adapter():
        assert reused() == (2 * BLOCK if field == "lora" else 0)
