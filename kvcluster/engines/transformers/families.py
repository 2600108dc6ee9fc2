"""How each family of vision models divides its processed inputs into images.

A family belongs here only if each image is encoded alone, its features fill its placeholders in
order, and the language model attends to them causally.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kvcluster.errors import RequestHashError

Inputs = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Image:
    inputs: Inputs
    """Its share of each argument: a valid call for this image alone."""
    num_tokens: int


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    split: Callable[[Any, Inputs, int], list[Image]]
    """Takes the model, the call's image arguments and the prompt's number of placeholders."""
    arguments: tuple[str, ...]
    axis: int = 0
    """Along which the images' inputs join."""
    needs_token_types: bool = False
    """Without `mm_token_type_ids` it gives images other positions."""


def _split_tiles(model: Any, inputs: Inputs, num_placeholders: int) -> list[Image]:
    """Each tile is an image of its own: text tokens between the tiles spell out the grid."""
    num_rows, num_tiles, _, height, width = inputs["pixel_values"].shape
    if any(each.shape[:2] != (1, num_tiles) for each in inputs.values()):
        raise RequestHashError(f"{num_rows} rows of images do not fit one prompt", "media")
    patch = model.config.vision_config.patch_size
    num_tokens = (height // patch) * (width // patch) // model.config.scale_factor**2
    tiles = ({k: v[:, n : n + 1] for k, v in inputs.items()} for n in range(num_tiles))
    # The model drops a tile of zeros as padding.
    return [Image(tile, num_tokens) for tile in tiles if tile["pixel_values"].to(model.dtype).any()]


def _split_rows(model: Any, inputs: Inputs, num_placeholders: int) -> list[Image]:
    tower = model.config.vision_config.model_type
    if tower not in ("clip_vision_model", "siglip_vision_model"):
        raise RequestHashError(f"images for a {tower} tower cannot be keyed", "pixel_values")
    rows = inputs["pixel_values"].split(1)
    return [Image({"pixel_values": row}, num_placeholders // len(rows)) for row in rows]


def _split_grids(model: Any, inputs: Inputs, num_placeholders: int) -> list[Image]:
    grids = inputs["image_grid_thw"]
    patches = inputs["pixel_values"].split(grids.prod(-1).tolist())
    merged = model.config.vision_config.spatial_merge_size**2
    return [
        Image({"pixel_values": pixels, "image_grid_thw": grid}, len(pixels) // merged)
        for pixels, grid in zip(patches, grids.split(1), strict=True)
    ]


_TILES = VisionFamily(
    split=_split_tiles, arguments=("pixel_values", "pixel_attention_mask"), axis=1
)
_ROWS = VisionFamily(split=_split_rows, arguments=("pixel_values",))
_GRIDS = VisionFamily(
    split=_split_grids, arguments=("pixel_values", "image_grid_thw"), needs_token_types=True
)
FAMILIES = {
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "llava": _ROWS,
    "qwen2_vl": _GRIDS,
    "qwen2_5_vl": _GRIDS,
    "qwen3_vl": _GRIDS,
}
"""By `model_type`."""
