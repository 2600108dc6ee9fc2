"""Reads the arguments of one `generate` call into a `Request`, or says why it has no key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from kvcluster.engines.transformers.base_model import unwrap
from kvcluster.engines.transformers.images import Images, image_arguments, read_images
from kvcluster.errors import RequestHashError
from kvcluster.keys.request import Request

# These choose tokens, stop, or shape the result, and never reach the model's forward pass. It is
# a list of what is safe, so that whatever transformers adds next is refused until it is read.
_HARMLESS = frozenset(
    """
    generation_config logits_processor stopping_criteria prefix_allowed_tokens_fn streamer tokenizer
    max_length max_new_tokens min_length min_new_tokens early_stopping max_time stop_strings
    do_sample num_beams num_return_sequences temperature top_k top_p min_p top_h typical_p
    epsilon_cutoff eta_cutoff repetition_penalty encoder_repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids renormalize_logits
    forced_bos_token_id forced_eos_token_id remove_invalid_values exponential_decay_length_penalty
    suppress_tokens begin_suppress_tokens sequence_bias watermarking_config
    output_scores output_logits return_dict_in_generate pad_token_id bos_token_id eos_token_id
    disable_compile transformers_version
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_lookbehind target_lookbehind
    """.split()  # noqa: SIM905
)
_SWITCHES = ("output_attentions", "output_hidden_states", "token_healing", "synced_gpus")
_NEUTRAL_VALUES = dict.fromkeys((*_SWITCHES, "low_memory", "use_mtp", "is_assistant"), False) | {
    "use_cache": True,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
}
_SETTINGS = tuple(name for name in vars(GenerationConfig()) if not name.startswith("_"))


@dataclass(frozen=True, kw_only=True)
class Call:
    request: Request
    num_rows: int
    """How many copies of the prompt `generate` runs: beams, or returned sequences."""
    arguments: dict[str, Any]
    """The same call, by keyword and with the mask that resuming from a cache needs."""
    images: Images

    def resuming(self, model: Any, num_tokens: int) -> dict[str, Any]:
        """The arguments for a cache that holds the first `num_tokens`."""
        arguments = self.images.without_first(num_tokens, self.arguments)
        if num_tokens and any("rope_deltas" in vars(module) for module in model.modules()):
            # Given a cache, an M-RoPE model offsets positions by what its previous call left
            # behind. Ask it for those of the whole prompt, as `generate` does without a cache.
            arguments["position_ids"] = self.position_ids(model)
        return arguments

    def position_ids(self, model: Any) -> Any:
        """Of the whole prompt."""
        others = {name: value for name, value in self.arguments.items() if name != "input_ids"}
        base = unwrap(model)[0]
        return base._prepare_position_ids_for_generation(self.arguments["input_ids"], others)


def read_call(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], salt: object) -> Call:
    """Raises `RequestHashError` unless the tokens, images and salt determine the KV.

    Its `reason` is the name of the argument at fault, where there is one.
    """
    arguments = _by_keyword(args, kwargs)
    prompts = [arguments.pop(name, None) for name in ("inputs", "input_ids")]
    mask = arguments.pop("attention_mask", None)
    settings = _in_effect(model, arguments)
    understood = _HARMLESS.union(image_arguments(model))
    for name, value in settings.items():
        if name not in understood and not _is_neutral(name, value):
            raise RequestHashError(f"{name} is not part of the key", name)
    if not isinstance(salt, str | None):
        raise RequestHashError("salt must be text", "salt")
    ids = _one_prompt([prompt for prompt in prompts if prompt is not None])
    tokens = ids[0].tolist()
    if _is_padded(ids, tokens, mask, settings):
        raise RequestHashError("the mask hides some of the prompt", "padding")
    # An explicit None overrides a setting. Anywhere else it is the default, and may be the cache.
    arguments = {k: v for k, v in arguments.items() if v is not None or k in _SETTINGS}
    arguments["input_ids"] = ids
    arguments["attention_mask"] = torch.ones_like(ids) if mask is None else mask
    images = read_images(model, ids, arguments)
    return Call(
        request=Request(tokens, media=images.media, salt=salt),
        images=images,
        num_rows=max(settings.get("num_beams", 1), settings.get("num_return_sequences", 1)),
        arguments=arguments,
    )


def _by_keyword(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    named = dict(zip(("inputs", "generation_config"), args, strict=False))
    if len(named) < len(args) or named.keys() & kwargs.keys():
        raise RequestHashError("pass all but the prompt and its config by keyword", "positional")
    return named | dict(kwargs)


def _in_effect(model: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """All that is set, by `generate`'s order: an argument, the call's config, the model's."""
    settings: dict[str, Any] = {}
    for config in (model.generation_config, arguments.get("generation_config")):
        values = ((name, getattr(config, name, None)) for name in _SETTINGS)
        settings |= {name: value for name, value in values if value is not None}
    settings |= arguments
    if settings.get("use_cache", True) is None:  # unlike any other, it is then off
        settings["use_cache"] = False
    return {name: value for name, value in settings.items() if value is not None}


def _is_neutral(name: str, value: object) -> bool:
    return isinstance(value, int | float) and value == _NEUTRAL_VALUES.get(name)


def _one_prompt(prompts: Sequence[Any]) -> torch.Tensor:
    ids = prompts[0] if len(prompts) == 1 else None
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or ids.is_floating_point():
        raise RequestHashError("the prompt must be one (1, tokens) tensor of ids", "input_ids")
    if len(ids) != 1:
        raise RequestHashError("a batch is not cached", "batch")
    return ids


def _is_padded(
    ids: torch.Tensor, tokens: list[int], mask: Any, settings: Mapping[str, Any]
) -> bool:
    if mask is not None:
        return not (mask.shape == ids.shape and bool((mask == 1).all()))
    # Given no mask, `generate` hides the pad token, unless that also ends a sequence.
    pads, ends = (
        set(torch.as_tensor(settings.get(name, [])).flatten().tolist())
        for name in ("pad_token_id", "eos_token_id")
    )
    return pads.isdisjoint(ends) and not pads.isdisjoint(tokens)
