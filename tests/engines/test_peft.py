import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap

from kvcluster.engines.transformers import Reuse
from kvcluster.engines.transformers.weights import digest_model
from tests.builders import BLOCK
from tests.engines.models import EXACT, assert_identical, assert_resumed, build_model, fresh_prompt

HIT = 2 * BLOCK
KINDS = {
    "lora": {},
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "embedding": {"target_modules": ["embed_tokens"]},
    "modules_to_save": {"modules_to_save": ["input_layernorm"]},
}


def lora_config(**options):
    fields = {"target_modules": ["k_proj", "v_proj"], "r": 4, "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", **fields | options)


def adapted(seed=1, name="default", **options):
    model = build_model()
    torch.manual_seed(seed)
    return peft.get_peft_model(model, lora_config(**options), name).eval()


def keys_of(model):
    return model.get_base_model().model.layers[0].self_attn.k_proj


@pytest.fixture
def reused():
    """Runs this test's prompt, checks the output against no cache, and gives the tokens loaded."""
    ids = fresh_prompt(HIT + 3)

    def run(cached, model):
        ours = cached.generate(ids, **EXACT)
        assert cached.last_reuse.reason is None
        assert_resumed(ours, model.generate(ids, **EXACT), cached.last_reuse.tokens)
        return cached.last_reuse.tokens

    return run


def test_the_base_model_and_two_adapters_never_share(attached, reused):
    model = adapted(name="a")
    model.add_adapter("b", lora_config())
    cached, keyed_by = attached(model.eval()), set()
    for expected in (0, HIT):
        with model.disable_adapter():
            assert reused(cached, model) == expected
            assert cached.last_reuse.lora is None
        for name in "ab":
            model.set_adapter(name)
            assert reused(cached, model) == expected
            keyed_by.add((cached.last_reuse.weights, cached.last_reuse.lora))
    assert [weights for weights, _ in keyed_by] == [digest_model(build_model())] * 2
    assert "weights_changes" not in cached.stats()


@pytest.mark.parametrize("kind", KINDS)
def test_content_decides_what_is_shared_and_names_do_not(attached, reused, kind):
    models = [adapted(*each, **KINDS[kind]) for each in [(1, "a"), (1, "b"), (2, "a")]]
    assert [reused(attached(model), model) for model in models] == [0, HIT, 0]
    plain = build_model()
    assert reused(attached(plain), plain) == 0
    with models[0].disable_adapter():
        assert reused(attached(models[0]), models[0]) == HIT


def test_an_adapter_loaded_by_transformers_shares_with_a_peft_model(attached, reused, tmp_path):
    adapted().half().save_pretrained(tmp_path)
    model = build_model()
    cached = attached(model, weights="v1")
    assert reused(cached, model) == 0
    model.load_adapter(str(tmp_path), "other")
    assert reused(cached, model.eval()) == 0
    wrapped = peft.PeftModel.from_pretrained(build_model(), tmp_path, autocast_adapter_dtype=False)
    assert reused(attached(wrapped, weights="v1"), wrapped) == HIT
    model.disable_adapters()
    assert reused(cached, model) == HIT
    assert (cached.last_reuse.weights, cached.last_reuse.lora) == ("v1", None)


@pytest.mark.parametrize("how", ["reload", "hotswap", "prepared hotswap"])
def test_new_weights_under_the_same_name_and_path_miss(attached, reused, tmp_path, how):
    adapted(1).save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(build_model(), tmp_path)
    if how == "prepared hotswap":
        prepare_model_for_compiled_hotswap(model, target_rank=8)
    cached = attached(model.eval())
    assert reused(cached, model) == 0
    for seed, expected in [(2, 0), (1, HIT)]:
        adapted(seed).save_pretrained(tmp_path)
        if how == "reload":
            model.load_adapter(tmp_path, "default")
        else:
            hotswap_adapter(model, str(tmp_path), "default", torch_device="cpu")
        assert reused(cached, model) == expected


def train_one_step(model):
    ids = fresh_prompt(8)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(keys_of(model).lora_B.parameters(), lr=0.1).step()


def saved_norm(model):
    return model.get_base_model().model.layers[0].input_layernorm.modules_to_save["default"]


CHANGES = {
    "training": train_one_step,
    "one element": lambda model: keys_of(model).lora_A["default"].weight.data[0, 1].add_(1),
    "scale": lambda model: keys_of(model).set_scale("default", 0.5),
    "saved module": lambda model: saved_norm(model).weight.data[1].add_(1),
    "one layer off": lambda model: keys_of(model).enable_adapters(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_adapter_misses_and_leaves_the_weights_identity_alone(attached, reused, change):
    model = adapted(**KINDS["modules_to_save"])
    cached = attached(model)
    assert reused(cached, model) == 0
    CHANGES[change](model)
    assert [reused(cached, model), reused(cached, model)] == [0, HIT]
    assert "weights_changes" not in cached.stats()


def test_the_active_set_its_order_and_its_scale_are_keyed(attached, reused):
    model = adapted(name="a")
    model.add_adapter("b", lora_config())
    cached = attached(model.eval())
    for names, expected in [("a", 0), ("ab", 0), ("ba", 0), ("ab", HIT)]:
        model.base_model.set_adapter(list(names))
        assert reused(cached, model) == expected
    with rescale_adapter_scale(model, 0.5):
        assert reused(cached, model) == 0
    assert reused(cached, model) == HIT


def test_merging_changes_the_weights_and_so_does_what_unmerging_leaves(attached, reused):
    model = adapted()
    cached = attached(model)
    assert reused(cached, model) == 0
    model.merge_adapter()
    assert reused(cached, model) == 0
    assert cached.last_reuse.lora is None
    unloaded = adapted().merge_and_unload()
    assert reused(attached(unloaded), unloaded) == HIT
    model.unmerge_adapter()
    assert reused(cached, model) == 0


def test_a_merge_that_touches_one_element_and_is_undone_is_noticed(attached, reused):
    model = adapted(target_modules=["layers.0.self_attn.k_proj"])
    for factor, at in [(keys_of(model).lora_A, (0, 1)), (keys_of(model).lora_B, (0, 0))]:
        factor["default"].weight.data.zero_()[at] = 4
    cached = attached(model)
    with model.disable_adapter():
        assert reused(cached, model) == 0
    model.merge_adapter()
    model.unmerge_adapter()
    with model.disable_adapter():
        assert reused(cached, model) == 0


def test_nothing_is_saved_if_the_adapter_changes_during_the_call(attached):
    model = adapted()
    cached = attached(model)

    def switch_off(ids, scores):
        model.base_model.disable_adapter_layers()
        return scores

    cached.generate(fresh_prompt(BLOCK), logits_processor=[switch_off], **EXACT)
    assert cached.stats()["failed_saves.peft"] == 1
    assert "saved_tokens" not in cached.stats()


UNKEYED = {
    "prompt tuning": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "prefix tuning": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "alora": lambda: lora_config(alora_invocation_tokens=[5]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "trainable tokens": lambda: lora_config(trainable_token_indices=[5]),
    "adapter_names": lora_config,
}


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("case", UNKEYED)
def test_what_cannot_be_keyed_goes_around_the_cache(attached, case):
    model = peft.get_peft_model(build_model(), UNKEYED[case]()).eval()
    cached, arguments, reason = attached(model), {"input_ids": fresh_prompt(HIT)} | EXACT, "peft"
    if case == "adapter_names":
        arguments[case], reason = ["__base__"], case
    assert_identical(cached.generate(**arguments), model.generate(**arguments))
    assert cached.last_reuse == Reuse(reason=reason)
    assert cached.stats() == {"calls": 1, f"uncacheable.{reason}": 1}
