"""Finds a model's config, and the identity of its weights, wherever it is kept."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcluster.errors import ModelError, one_line

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


@dataclass(frozen=True)
class Source:
    name: str
    config: Mapping[str, Any]
    identify_weights: Callable[[], str | None] = lambda: None
    """Deferred, since for a folder it reads every weight file."""


def read_source(source: str | os.PathLike[str] | Mapping[str, Any], revision: str | None) -> Source:
    if isinstance(source, Mapping):
        return Source(str(source.get("_name_or_path") or source.get("model_type")), source)
    name = os.fspath(source)
    path = Path(name).expanduser()
    if path.is_dir():
        return Source(name, _read_json(path / "config.json"), lambda: _digest_weights(path))
    is_hub_name = isinstance(source, str) and not name.startswith(("/", ".", "~"))
    if path.exists() or path.suffix == ".json" or not is_hub_name:
        return Source(name, _read_json(path))
    file = _download_config(name, revision)
    # The hub's cache keeps each file under the commit that the revision resolved to.
    return Source(name, _read_json(file), lambda: f"commit:{file.parent.name}")


def _download_config(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision))
    except Exception as error:
        raise ModelError(
            f"model {name!r} is no file or folder, and the Hugging Face hub did not give its "
            f"config ({one_line(error)[:200]})"
        ) from None


def _read_json(path: Path) -> Mapping[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return config


def _digest_weights(folder: Path) -> str | None:
    files = sorted(file for file in folder.iterdir() if file.suffix in _WEIGHT_SUFFIXES)
    if not files:
        return None
    digest = hashlib.sha256()
    for file in files:
        try:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        except OSError as error:
            raise ModelError(f"cannot read {file}: {error.strerror}") from None
    return f"sha256:{digest.hexdigest()}"
