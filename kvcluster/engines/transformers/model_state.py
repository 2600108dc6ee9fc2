"""Refuses a model whose forward pass depends on more than its weights, config and inputs."""

from typing import Any

import torch
from torch.nn.modules import module as every_module

from kvcluster.errors import RequestHashError


def require_plain_forward(model: Any) -> None:
    """Raises `RequestHashError`. All of this can change between two calls."""
    if torch.is_autocast_enabled(model.device.type):
        raise RequestHashError("autocast changes the precision", "autocast")
    if not _is_causal(model.config):
        raise RequestHashError("a token attends to more than its prefix", "attention")
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        raise RequestHashError("a global hook may change any layer", "hooks")
    for module in model.modules():
        if module.training:
            raise RequestHashError("dropout is on; call model.eval()", "training")
        if _is_hooked(module):
            raise RequestHashError(f"{type(module).__name__} is hooked or patched", "hooks")


def _is_causal(config: Any) -> bool:
    fields = vars(config) | vars(config.get_text_config())
    return not (
        config.model_type == "paligemma"  # attends both ways within the prompt
        or fields.get("is_causal") is False
        or fields.get("add_cross_attention")
        or fields.get("use_bidirectional_attention") in (True, "all")
    )


def _is_hooked(module: torch.nn.Module) -> bool:
    if module._forward_pre_hooks or "forward" in module.__dict__:
        return True
    # Once asked for hidden states, transformers leaves hooks behind that only read.
    return bool(module._forward_hooks) and any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
        for hook in module._forward_hooks.values()
    )
