"""What determines an engine's KV apart from its requests: its weights and its settings."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from kvcluster.errors import ModelError
from kvcluster.model.sources import read_source
from kvcluster.model.weight_files import digest_weights

# Formats whose weights are exactly the files of the model's folder or commit.
_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "pt", "mistral", "sharded_state")
_WITHOUT_MODEL = ("ngram", "ngram_gpu", "suffix")
_PATH_FIELDS = ("_name_or_path", "_commit_hash", "transformers_version")
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def fresh_version() -> str:
    return f"random:{secrets.token_hex(16)}"


def joint_version(names: Sequence[str]) -> str:
    """Returns the version of an engine's weights, given what each of its ranks calls its own."""
    if len(set(names)) == 1:
        return names[0]
    kind = "random" if any(name.startswith("random:") for name in names) else "live"
    return f"{kind}:{_digest(names)}"


def identify_weights(vllm_config: Any, given: str | None) -> str:
    """Returns the commit or the content that the engine has loaded, or else what the user calls it.

    Raises `ModelError` if the files cannot tell, for the model or for its draft.
    """
    if given:
        return given
    load = vllm_config.load_config
    version = _identify(vllm_config.model_config, str(load.load_format))
    draft = draft_model(vllm_config)
    if draft and draft.model != vllm_config.model_config.model:
        load = vllm_config.speculative_config.draft_load_config or load
        version += f"+draft-{_identify(draft, str(load.load_format))}"
    return version


def draft_model(vllm_config: Any) -> Any:
    """Returns the config of the model that drafts tokens, or None if no model does."""
    draft = vllm_config.speculative_config
    return draft.draft_model_config if draft and draft.method not in _WITHOUT_MODEL else None


def draft_digest(vllm_config: Any) -> str:
    """Covers the settings that determine a draft model's KV. Its weights are in the version."""
    if (model := draft_model(vllm_config)) is None:
        return ""
    method, config = vllm_config.speculative_config.method, model.hf_config.to_dict()
    return f"{method}:{_digest([_without_paths(config), model.quantization, model.dtype])}"


def settings_digest(vllm_config: Any) -> str:
    model, cache = vllm_config.model_config, vllm_config.cache_config
    config = _without_paths(model.hf_config.to_dict())
    settings = {
        "config": config,
        "implementation": model.architectures,
        "cache": [cache.cache_dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype],
        "lora_dtype": vllm_config.lora_config and vllm_config.lora_config.lora_dtype,
    }
    # vLLM fixes these kinds of RoPE from the engine's length limit.
    if any(f'"{kind}"' in json.dumps(config, default=str) for kind in ("longrope", "dynamic")):
        settings["max_model_len"] = model.max_model_len
    if media := model.multimodal_config:
        # A media item's id covers the raw input, so what processes it belongs here.
        files = (Path(model.model, name) for name in _PROCESSOR_FILES)
        settings["processor"] = [file.read_text() for file in files if file.is_file()]
        settings["media"] = [media.mm_processor_kwargs, media.video_pruning_rate]
    return _digest(settings)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _identify(model: Any, load_format: str) -> str:
    if load_format not in _FROM_FILES or getattr(model, "model_weights", None) not in (
        None,
        "",
        model.model,
    ):
        raise ModelError(f"load_format {load_format!r} or model_weights takes them from elsewhere")
    source = read_source(model.model, model.revision)
    if source.commit:
        if getattr(model.hf_config, "_commit_hash", None) not in (None, source.commit):
            raise ModelError("the hub's branch moved while the engine started")
        return f"commit:{source.commit}"
    digest = digest_weights(source.folder, source.config) if source.folder else None
    if digest is None or source.folder is None:
        raise ModelError(f"{model.model} has no weight files")
    # The engine loaded them a while ago, and they may have been replaced since.
    files = [path for path in source.folder.iterdir() if not path.name.startswith(".")]
    changed_at = max(stat.st_ctime for path in files for stat in (path.stat(), path.lstat()))
    if changed_at > psutil.Process().create_time() + 1:  # that time is only so precise
        raise ModelError(f"{model.model} changed after the engine's process began")
    return digest


def _without_paths(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        str(key): _without_paths(value) for key, value in config.items() if key not in _PATH_FIELDS
    }
