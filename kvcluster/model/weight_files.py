"""Identifies the weights in a folder by their content."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvcluster.errors import ModelError
from kvcluster.model.fields import Fields
from kvcluster.model.file_digests import digest_files
from kvcluster.model.snapshots import snapshot_commit
from kvcluster.model.sources import read_json

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_INDEX_SUFFIX = ".index.json"
# These decide which tensors are loaded and what is computed from them.
_STEERING_SUFFIXES = (_INDEX_SUFFIX, "adapter_config.json", ".py")
_TRAINER_STATE = ("optimizer", "rng_state", "scaler", "scheduler", "training_args")


def digest_weights(folder: Path, config: Mapping[str, Any]) -> str | None:
    """Returns "sha256:" and a digest of the content, through links. An unedited snapshot in the
    hub's cache gives "commit:" and its commit, as its hub name does.

    None if the folder holds no weights. Raises `ModelError` if one that it names is unreadable.
    """
    try:
        listed = {each.name for each in folder.iterdir() if not each.is_dir()}
    except OSError as error:
        raise ModelError(f"cannot read {folder}: {error.strerror}") from None
    if isinstance(chosen := config.get("transformers_weights"), str):
        listed.add(chosen)
    weights = {
        name
        for name in listed
        if name.endswith(_WEIGHT_SUFFIXES) and not name.startswith(_TRAINER_STATE)
    }
    for index in (name for name in listed if name.endswith(_INDEX_SUFFIX)):
        shards = set(
            map(str, Fields(read_json(folder / index)).section("weight_map").values.values())
        )
        # A download often leaves out a whole format and keeps its index. Part of one is an error.
        if any((folder / shard).exists() for shard in shards):
            weights |= shards
    if not weights:
        return None
    names = sorted(weights | {name for name in listed if name.endswith(_STEERING_SUFFIXES)})
    digests = digest_files(folder, names)
    if commit := snapshot_commit(folder, dict(zip(names, digests, strict=True))):
        return f"commit:{commit}"
    return f"sha256:{hashlib.sha256(json.dumps([names, digests]).encode()).hexdigest()}"
