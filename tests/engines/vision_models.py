"""Tiny random vision models from the real classes, and calls as their processors make them."""

import functools

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.engines.models import CONFIGS, fresh_prompt

IMAGE, VIDEO = 1, 2
IMAGE_TOKENS = 16
_TEXT = CONFIGS["llama"] | {"initializer_range": 0.2, "pad_token_id": 0}
_TEXT |= {"bos_token_id": None, "eos_token_id": None}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "patch_size": 2}
_TOWER |= {"num_attention_heads": 2, "initializer_range": 0.2}
_TILES = {"text_config": _TEXT, "vision_config": _TOWER | {"image_size": 16}, "pad_token_id": 0}
_ROWS = {"text_config": _TEXT, "vision_config": _TOWER | {"image_size": 8}}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_QWEN_TEXT = {k: v for k, v in _TEXT.items() if k != "model_type"} | {"rope_parameters": _MROPE}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 2, "initializer_range": 0.2}
_NEWER_TOWER = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}


def _qwen(**tower):
    return {
        "text_config": _QWEN_TEXT,
        "vision_config": _QWEN_TOWER | tower,
        "video_token_id": VIDEO,
    }


VISION_CONFIGS = {
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "llava": _ROWS,
    "qwen2_vl": _qwen(embed_dim=16, hidden_size=32),
    "qwen2_5_vl": _qwen(**_NEWER_TOWER, window_size=8, fullatt_block_indexes=[1]),
    "qwen3_vl": _qwen(**_NEWER_TOWER, num_position_embeddings=16, deepstack_visual_indexes=[0]),
}


def build_vision_model(kind, like=None, **text_changes):
    torch.manual_seed(0)
    fields = {
        k: dict(v) if isinstance(v, dict) else v for k, v in VISION_CONFIGS[like or kind].items()
    }
    fields["text_config"] |= text_changes
    config = AutoConfig.for_model(kind, **fields, initializer_range=0.2)
    config.image_token_id = IMAGE
    return AutoModelForImageTextToText.from_config(config, dtype=torch.float16).eval()


def text(num_tokens):
    return fresh_prompt(num_tokens)[0].tolist()


def inputs_for(kind, *pieces):
    """Each piece is a list of text tokens, or a number that seeds an image."""
    tokens = [t for x in pieces for t in (x if isinstance(x, list) else [IMAGE] * IMAGE_TOKENS)]
    inputs = {"input_ids": torch.tensor([tokens])}
    seeds = [torch.Generator().manual_seed(x) for x in pieces if isinstance(x, int)]

    def pixels(*shape):
        return torch.cat([torch.randn(shape, generator=seed) for seed in seeds])

    if kind.startswith("qwen"):
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
    if not seeds:
        return inputs
    if kind.startswith("qwen"):
        grids = torch.tensor([[1, 8, 8]] * len(seeds))
        return inputs | {"pixel_values": pixels(64, 24), "image_grid_thw": grids}
    if kind == "llava":
        return inputs | {"pixel_values": pixels(1, 3, 8, 8)}
    mask = torch.ones(1, len(seeds), 16, 16, dtype=torch.bool)
    return inputs | {"pixel_values": pixels(1, 3, 16, 16)[None], "pixel_attention_mask": mask}


def record_encoded_pixels(model):
    """Returns a list that gains the number of pixel values in each run of the vision tower."""
    sizes, encode = [], model.model.get_image_features

    def recording(*args, **kwargs):
        sizes.append((args[0] if args else kwargs["pixel_values"]).numel())
        return encode(*args, **kwargs)

    model.model.get_image_features = functools.wraps(encode)(recording)
    return sizes
