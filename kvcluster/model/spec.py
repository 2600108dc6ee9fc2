"""All that kvcluster needs to know about a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvcluster.errors import ModelError
from kvcluster.model.groups import LayerGroup


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Build one with `from_hf`, or from `LayerGroup`s as docs/models.md shows."""

    name: str
    """`status` shows it, and `route` selects by it. No key depends on it."""
    model_type: str
    num_layers: int
    groups: tuple[LayerGroup, ...]
    vocab_size: int | None
    dtype: str
    """The element type of the attention cache."""
    compute_dtype: str
    """The type that the model runs in, which differs from `dtype` when the cache is fp8."""
    placeholder_tokens: tuple[int, ...] = ()
    """Tokens that stand for media. One outside every media run makes a request uncacheable."""
    speculative: str = ""
    """Speculative decoding settings that change KV."""
    lookahead: int = 0
    """How many tokens after a block its KV depends on, as that of a draft model may."""
    weights: str | None = None
    """A resolved commit, a content digest or the user's version; None if only a config was read."""
    quantization: str = ""
    rope: str = ""
    config_digest: str = ""
    """Covers every other field of the config that could change what is computed."""
    max_stable_tokens: int | None = None
    """Past this length RoPE varies with the final length, so a prefix has no one KV."""

    @classmethod
    def from_hf(
        cls,
        source: str | os.PathLike[str] | Mapping[str, Any],
        *,
        revision: str | None = None,
        dtype: object = None,
        kv_dtype: object = None,
        speculative: str | Mapping[str, Any] | None = None,
        weights: str | None = None,
        read_weights: bool = True,
    ) -> "ModelSpec":
        """Reads a Hugging Face config from a hub name, a folder, a file or a dict.

        `dtype` replaces the config's, and `kv_dtype` is the attention cache's where that differs.
        No model computes in fp8, so an fp8 `dtype` is taken as `kv_dtype`. `weights` names the
        version of the weights, in place of the hub's commit or the digest of a folder's weight
        files. With it, or with `read_weights=False`, no weight file is opened.

        Raises `ModelError`, naming the field, for a cache that it cannot describe.
        """
        from kvcluster.model.hf_config import describe
        from kvcluster.model.sources import read_source
        from kvcluster.model.weight_files import digest_weights

        if weights is not None and not (isinstance(weights, str) and weights):
            raise ModelError(f"weights must be text that names a version, not {weights!r}")
        found = read_source(source, revision)
        try:
            spec = describe(
                found.config, found.name, dtype=dtype, kv_dtype=kv_dtype, speculative=speculative
            )
        except ModelError as error:
            raise ModelError(f"{found.name}: {error}") from None
        if weights is None and found.commit:
            weights = f"commit:{found.commit}"
        if weights is None and found.folder and read_weights:
            weights = digest_weights(found.folder, found.config)
        return replace(spec, weights=weights)
