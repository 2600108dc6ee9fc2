"""The images of one call: their ids, their places in the prompt, and which are left to compute."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvcluster.engines.transformers.families import FAMILIES, Image
from kvcluster.engines.transformers.tensors import digest_tensor
from kvcluster.errors import RequestHashError
from kvcluster.keys.request import Media

_TOKEN_TYPES = "mm_token_type_ids"


@dataclass(frozen=True)
class Images:
    """In the prompt's order."""

    media: Sequence[Media] = ()
    parts: Sequence[Image] = ()
    axis: int = 0

    def resumable(self, num_tokens: int, num_rows: int) -> int:
        """How much of a hit the model can go on from. It cannot start inside an image."""
        spans = [(item.runs[0][0], sum(item.runs[-1])) for item in self.media]
        if spans and num_rows > 1:  # to copy features to each row, `generate` needs all or none
            spans = [(spans[0][0], spans[-1][1])]
        return next((start for start, end in spans if start < num_tokens < end), num_tokens)

    def without_first(self, num_tokens: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """`arguments`, less the inputs of the images within the first `num_tokens`."""
        if not self.media or num_tokens <= self.media[0].runs[0][0]:
            return dict(arguments)
        kept = {k: v for k, v in arguments.items() if k not in self.parts[0].inputs}
        return kept | self.within(num_tokens, math.inf)

    def within(self, start: int, stop: float) -> dict[str, torch.Tensor]:
        """The inputs of the images that begin in this range of tokens."""
        pairs = zip(self.media, self.parts, strict=True)
        found = [part.inputs for item, part in pairs if start <= item.runs[0][0] < stop]
        names = found[0] if found else ()
        return {name: torch.cat([each[name] for each in found], self.axis) for name in names}


def image_arguments(model: Any) -> tuple[str, ...]:
    """The arguments that `read_images` answers for."""
    family = FAMILIES.get(model.config.model_type)
    return (_TOKEN_TYPES, *(family.arguments if family else ()))


def read_images(model: Any, ids: torch.Tensor, arguments: Mapping[str, Any]) -> Images:
    """Raises `RequestHashError` unless the images fill the prompt's placeholders exactly."""
    inputs = {k: arguments[k] for k in image_arguments(model) if arguments.get(k) is not None}
    token_types = inputs.pop(_TOKEN_TYPES, None)
    if not inputs:
        _require_token_types(token_types, torch.zeros_like(ids))
        return Images()
    family, is_image = FAMILIES[model.config.model_type], ids == model.config.image_token_id
    if token_types is None and family.needs_token_types:
        raise RequestHashError(f"images need {_TOKEN_TYPES}", _TOKEN_TYPES)
    _require_token_types(token_types, is_image)
    positions = is_image[0].nonzero().flatten().tolist()
    try:
        parts = family.split(model, inputs, len(positions))
    except RequestHashError:
        raise
    except Exception as error:
        raise RequestHashError("the image inputs are malformed", "media") from error
    sizes = [part.num_tokens for part in parts]
    if min(sizes, default=0) < 1 or sum(sizes) != len(positions):
        raise RequestHashError("the images do not match the prompt's placeholders", "media")
    media, start = [], 0
    for part in parts:
        media.append(Media(_identify(part), _runs(positions[start : start + part.num_tokens])))
        start += part.num_tokens
    return Images(media, parts, family.axis)


def _require_token_types(given: Any, expected: torch.Tensor) -> None:
    if given is not None and not (
        isinstance(given, torch.Tensor) and given.tolist() == expected.long().tolist()
    ):
        raise RequestHashError(f"{_TOKEN_TYPES} must mark exactly the images", _TOKEN_TYPES)


def _identify(image: Image) -> str:
    digests = {name: digest_tensor(tensor) for name, tensor in image.inputs.items()}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _runs(positions: Sequence[int]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for position in positions:
        if runs and sum(runs[-1]) == position:
            runs[-1] = (runs[-1][0], runs[-1][1] + 1)
        else:
            runs.append((position, 1))
    return runs
