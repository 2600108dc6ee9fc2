import json
import os

import pytest

from kvcluster import ModelSpec
from kvcluster.errors import ModelError
from tests.builders import TINY_CONFIG

SHARDS = ("model-1.safetensors", "more/model-2.safetensors")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    (folder / "more").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG))
    index = {"weight_map": dict(zip("ab", SHARDS, strict=True))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for shard in SHARDS:
        (folder / shard).write_bytes(b"old")
    return folder


def identity(folder):
    return ModelSpec.from_hf(folder).weights


@pytest.mark.parametrize("shard", SHARDS)
def test_new_bytes_of_the_same_size_and_time_are_new_weights(folder, shard):
    before, stat = identity(folder), (folder / shard).stat()
    (folder / shard).write_bytes(b"new")
    os.utime(folder / shard, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert identity(folder) != before


def test_a_link_stands_for_its_target(folder, tmp_path):
    before, blob = identity(folder), tmp_path / "blob"
    (folder / SHARDS[0]).rename(blob)
    (folder / SHARDS[0]).symlink_to(blob)
    assert identity(folder) == before
    blob.write_bytes(b"new")
    assert identity(folder) != before


def test_the_models_code_counts_and_trainer_state_does_not(folder):
    before = identity(folder)
    (folder / "optimizer.pt").write_bytes(b"moments")
    assert identity(folder) == before
    (folder / "modeling_mine.py").write_text("scale = 2")
    assert identity(folder) != before


def test_a_missing_shard_is_an_error_unless_weights_go_unread(folder):
    (folder / SHARDS[1]).unlink()
    with pytest.raises(ModelError, match="model-2"):
        identity(folder)
    assert ModelSpec.from_hf(folder, weights="v2").weights == "v2"
    assert ModelSpec.from_hf(folder, read_weights=False).weights is None


def test_an_empty_version_is_refused():
    with pytest.raises(ModelError, match="weights"):
        ModelSpec.from_hf(TINY_CONFIG, weights="")
