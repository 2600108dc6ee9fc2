"""What a call asks to have blended, and whether the call and the model allow it."""

import itertools
import operator
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from kvcluster.engines.transformers.base_model import unwrap
from kvcluster.errors import ConfigError
from kvcluster.keys.request import Request
from kvcluster.model.spec import ModelSpec

DEFAULT_RECOMPUTE = 0.15

# In every layer these rotate each key's first half against its second, after any norm, and use
# position in no other way. Others pair neighbours, or leave some layers or dimensions unrotated.
FAMILIES = (
    "gemma",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)
# Their frequencies are fixed, so a shift in position is one more rotation.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# These take a mask of any form.
_ATTENTION = ("sdpa", "eager")


@dataclass(frozen=True)
class BlendOptions:
    documents: tuple[range, ...]
    """Ascending and disjoint."""
    recompute: float

    @classmethod
    def of(cls, documents: Any, recompute: Any) -> Self | None:
        """None if the call did not ask for blending. Raises `ConfigError`."""
        if documents is None:
            if recompute is not None:
                raise ConfigError("recompute is for blending, and needs documents")
            return None
        share = DEFAULT_RECOMPUTE if recompute is None else recompute
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) <= 1:
            raise ConfigError(f"recompute must be a share from 0 to 1, not {share!r}")
        return cls(_read_spans(documents), float(share))

    def require_within(self, num_tokens: int) -> None:
        if self.documents and (stop := self.documents[-1].stop) > num_tokens:
            raise ConfigError(f"documents reach token {stop}, and the prompt has {num_tokens}")


def request_refusal(request: Request) -> str | None:
    """A document is keyed by its tokens alone, so nothing else may bear on the prompt's KV."""
    present = {
        "media": bool(request.media),
        "lora": request.lora is not None,
        "salt": request.salt is not None,
        "embeddings": bool(request.embeddings),
    }
    return next((name for name, is_there in present.items() if is_there), None)


def model_refusal(model: Any, spec: ModelSpec) -> str | None:
    """Names what keeps this model's keys from being moved to another position."""
    base = unwrap(model)[0]
    family = base.config.model_type
    if family not in FAMILIES:
        return f"model.{family}"
    if not type(base.base_model).__module__.startswith(f"transformers.models.{family}."):
        return f"model.{type(base.base_model).__name__}"  # remote code under a known type
    if (rope_type := base.base_model.rotary_emb.rope_type) not in ROPE_TYPES:
        return f"rope.{rope_type}"
    if other := next((group.kind for group in spec.groups if group.kind != "full"), None):
        return f"layers.{other}"
    if (attention := base.config._attn_implementation) not in _ATTENTION:
        return f"attention.{attention}"
    return None


def _read_spans(documents: Any) -> tuple[range, ...]:
    try:
        pairs = sorted((operator.index(a), operator.index(b)) for a, b in documents)
    except (TypeError, ValueError):
        raise ConfigError("documents must be (first position, length) pairs of integers") from None
    for start, length in pairs:
        if start < 0 or length < 1:
            raise ConfigError(f"documents has ({start}, {length}), which is no span of the prompt")
    spans = tuple(range(start, start + length) for start, length in pairs)
    for one, following in itertools.pairwise(spans):
        if following.start < one.stop:
            raise ConfigError(f"documents overlap at token {following.start}")
    return spans
