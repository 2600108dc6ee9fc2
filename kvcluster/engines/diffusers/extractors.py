"""What the step cache must know about a family of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kvcluster.errors import ModelError


@dataclass(frozen=True, kw_only=True)
class Extractor:
    """For a transformer whose blocks take the latents as `hidden_states`."""

    blocks: tuple[str, ...]
    """The names of its lists of blocks, in the order that they run."""
    head: str
    """The name of the module whose first argument is the blocks' final `hidden_states`."""
    modulate: Callable[[Any, Mapping[str, Any]], torch.Tensor]
    """Given the first block and its arguments by name, its timestep-modulated input."""
    returns: tuple[str, ...] = ("hidden_states",)
    """The arguments whose new values a block returns, in order. One is returned bare."""
    coefficients: tuple[float, ...] = (1.0, 0.0)
    """From the input's relative change to the residual's, highest degree first."""


def _modulate_flux(block: Any, arguments: Mapping[str, Any]) -> torch.Tensor:
    modulated: torch.Tensor = block.norm1(arguments["hidden_states"], emb=arguments["temb"])[0]
    return modulated


_KNOWN = {
    "FluxTransformer2DModel": Extractor(
        blocks=("transformer_blocks", "single_transformer_blocks"),
        head="norm_out",
        modulate=_modulate_flux,
        returns=("encoder_hidden_states", "hidden_states"),
        # As TeaCache's authors fitted them for FLUX.1-dev.
        coefficients=(498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861),
    )
}


def extractor_for(transformer: Any) -> Extractor:
    for kind in type(transformer).__mro__:
        if kind.__name__ in _KNOWN:
            return _KNOWN[kind.__name__]
    raise ModelError(f"the step cache does not know {type(transformer).__name__}; pass extractor=")


def hooked_modules(transformer: Any, extractor: Extractor) -> tuple[list[Any], Any]:
    """The blocks, and the head."""
    try:
        lists = [transformer.get_submodule(name) for name in extractor.blocks]
        head = transformer.get_submodule(extractor.head)
        blocks = [block for each in lists for block in each]
    except (AttributeError, TypeError) as error:
        raise ModelError(f"the extractor does not fit this transformer: {error}") from None
    if not blocks:
        raise ModelError("the extractor's blocks are empty")
    return blocks, head
