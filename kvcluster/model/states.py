"""The recurrent state of each kind of mixer, as transformers' cache holds it.

Conv tensors keep a whole kernel of inputs in the model's dtype. Temporal ones are float32.
"""

from collections.abc import Callable

from kvcluster.errors import ModelError
from kvcluster.model.fields import Fields
from kvcluster.model.groups import StateTensor

States = tuple[StateTensor, ...]
Mixer = Callable[[Fields, str], States]
"""From a config and the compute dtype."""


def mamba(config: Fields, dtype: str) -> States:
    width = config.count("mamba_expand") * config.count("hidden_size")
    return (
        _conv(((width, 1),), config.count("mamba_d_conv"), dtype),
        _temporal(width, config.count("mamba_d_state")),
    )


def mamba2(config: Fields, dtype: str) -> States:
    heads, size = config.count("mamba_n_heads"), config.count("mamba_d_state")
    if config.get("mamba_d_head") == "auto":
        width = config.optional_count("mamba_d_ssm") or (
            config.count("mamba_expand") * config.count("hidden_size")
        )
        if width % heads:
            raise ModelError(f"mamba_n_heads, {heads}, does not divide the mixer's width, {width}")
        head_dim = width // heads
    else:
        head_dim = config.count("mamba_d_head")
    b_or_c = (config.count("mamba_n_groups"), size)
    return (
        _conv(((heads, head_dim), b_or_c, b_or_c), config.count("mamba_d_conv"), dtype),
        _temporal(heads, head_dim, size),
    )


def gated_delta(config: Fields, dtype: str) -> States:
    key = (config.count("linear_num_key_heads"), config.count("linear_key_head_dim"))
    heads, head_dim = config.count("linear_num_value_heads"), config.count("linear_value_head_dim")
    return (
        _conv((key, key, (heads, head_dim)), config.count("linear_conv_kernel_dim"), dtype),
        _temporal(heads, key[1], head_dim),
    )


def kimi_delta(config: Fields, dtype: str) -> States:
    section = config.section("linear_attn_config")
    heads = section.optional_count("num_heads") or config.count("linear_num_heads")
    head_dim = section.optional_count("head_dim") or config.count("linear_head_dim")
    kernel = section.optional_count("short_conv_kernel_size") or config.count(
        "linear_conv_kernel_dim"
    )
    return _conv(((heads, head_dim),) * 3, kernel, dtype), _temporal(heads, head_dim, head_dim)


def short_conv(config: Fields, dtype: str) -> States:
    return (_conv(((config.count("hidden_size"), 1),), config.count("conv_L_cache"), dtype),)


def _conv(parts: tuple[tuple[int, int], ...], kernel: int, dtype: str) -> StateTensor:
    channels = sum(units * rows for units, rows in parts)
    return StateTensor(role="conv", shape=(channels, kernel), dtype=dtype, parts=parts)


def _temporal(*shape: int) -> StateTensor:
    return StateTensor(role="temporal", shape=shape, dtype="float32", parts=((shape[0], 1),))
