"""What determines an engine's KV apart from the request."""

import hashlib
import json
from dataclasses import dataclass

from kvcluster.errors import ConfigError, ModelError
from kvcluster.keys.encoding import KEY_FORMAT_VERSION, NUMBER_LIMIT, Tag, numbers_field, text_field
from kvcluster.model.spec import ModelSpec

MAX_BLOCK_SIZE = NUMBER_LIMIT // 4 - 1
"""The length of a block's field must fit its header."""


@dataclass(frozen=True, kw_only=True)
class Namespace:
    """Complete for hashing: a scheduler reads one from the registry and needs no model."""

    weights: str
    model_type: str
    quantization: str
    dtype: str
    compute_dtype: str
    rope: str
    config_digest: str
    block_size: int
    vocab_size: int | None
    speculative: str = ""
    lookahead: int = 0
    placeholder_tokens: tuple[int, ...] = ()
    max_stable_tokens: int | None = None
    """Only refuses requests, so it is not hashed."""

    @classmethod
    def of(cls, model: ModelSpec, block_size: int) -> "Namespace":
        if not 0 < block_size <= MAX_BLOCK_SIZE:
            raise ConfigError(f"block_size must be from 1 to {MAX_BLOCK_SIZE}, not {block_size}")
        if not model.weights:
            raise ModelError(
                f"{model.name}: the weights are unidentified; "
                "pass weights= with a version that changes whenever they do"
            )
        return cls(
            weights=model.weights,
            model_type=model.model_type,
            quantization=model.quantization,
            dtype=model.dtype,
            compute_dtype=model.compute_dtype,
            rope=model.rope,
            config_digest=model.config_digest or _digest_of_shapes(model),
            block_size=block_size,
            vocab_size=model.vocab_size,
            speculative=model.speculative,
            lookahead=model.lookahead,
            placeholder_tokens=tuple(sorted(set(model.placeholder_tokens))),
            max_stable_tokens=model.max_stable_tokens,
        )

    def digest(self) -> bytes:
        fields = (
            numbers_field(Tag.VERSION, KEY_FORMAT_VERSION),
            text_field(Tag.WEIGHTS, self.weights),
            text_field(Tag.MODEL_TYPE, self.model_type),
            text_field(Tag.QUANTIZATION, self.quantization),
            text_field(Tag.DTYPE, self.dtype),
            text_field(Tag.ROPE, self.rope),
            numbers_field(Tag.BLOCK_SIZE, self.block_size),
            numbers_field(Tag.VOCAB_SIZE, self.vocab_size or 0),
            text_field(Tag.CONFIG, self.config_digest),
            text_field(Tag.COMPUTE_DTYPE, self.compute_dtype),
            text_field(Tag.SPECULATIVE, self.speculative),
            # Some models' placeholders are negative: those are taken in two's complement.
            numbers_field(Tag.PLACEHOLDERS, *(t % NUMBER_LIMIT for t in self.placeholder_tokens)),
            numbers_field(Tag.LOOKAHEAD, self.lookahead) if self.lookahead else b"",
        )
        return hashlib.sha256(b"".join(fields)).digest()


def _digest_of_shapes(model: ModelSpec) -> str:
    """Stands in for the config of a model that was described without one."""
    groups = [
        [
            *(group.kind, list(group.layers), group.window, group.is_chunked),
            None if group.opaque else [group.kv_heads, group.head_dim, group.v_head_dim],
            [[each.role, each.shape, each.dtype, each.parts] for each in group.states],
        ]
        for group in model.groups
    ]
    return hashlib.sha256(json.dumps([model.num_layers, groups]).encode()).hexdigest()
