"""A small Flux with random weights, and its denoising loop one step at a time."""

from typing import Any

import numpy as np
import torch
from diffusers import FluxTransformer2DModel

from kvcluster.engines.diffusers import guide

CHANNELS, TEXT_WIDTH, TEXT_TOKENS = 16, 32, 8


def build_flux(*, double_blocks: int, single_blocks: int, heads: int) -> Any:
    """The same weights each time."""
    torch.manual_seed(0)
    return FluxTransformer2DModel(
        in_channels=CHANNELS,
        num_layers=double_blocks,
        num_single_layers=single_blocks,
        attention_head_dim=16,
        num_attention_heads=heads,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        axes_dims_rope=(4, 6, 6),
    ).eval()


class Denoising:
    """Euler steps from noise, for an image of `side` by `side` tokens and random prompts."""

    def __init__(self, seed: int, side: int, num_steps: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.latents = torch.randn(1, side * side, CHANNELS, generator=generator)
        self.position = 0
        self.prompts = [
            {
                "encoder_hidden_states": torch.randn(
                    1, TEXT_TOKENS, TEXT_WIDTH, generator=generator
                ),
                "pooled_projections": torch.randn(1, TEXT_WIDTH, generator=generator),
            }
            for _ in range(2)
        ]
        even = np.linspace(1, 0, num_steps + 1)
        self._sigmas = (3 * even / (1 + 2 * even)).tolist()  # more steps at high noise, as Flux has
        grid = torch.arange(float(side))
        self._image_ids = torch.cartesian_prod(grid[:1], grid, grid)

    def inputs(self) -> list[dict[str, torch.Tensor]]:
        """The transformer's arguments at this step: the positive branch's, then the negative's."""
        shared = {
            "hidden_states": self.latents,
            "timestep": torch.tensor([self._sigmas[self.position]]),
            "img_ids": self._image_ids,
            "txt_ids": torch.zeros(TEXT_TOKENS, 3),
        }
        return [shared | prompt for prompt in self.prompts]

    @torch.no_grad()
    def advance(self, transformer: Any, **guidance: Any) -> None:
        velocity = guide(transformer, *self.inputs(), **guidance)
        now, following = self._sigmas[self.position : self.position + 2]
        self.latents = self.latents + (following - now) * velocity
        self.position += 1

    def finish(self, transformer: Any, **guidance: Any) -> torch.Tensor:
        while self.position < len(self._sigmas) - 1:
            self.advance(transformer, **guidance)
        return self.latents
