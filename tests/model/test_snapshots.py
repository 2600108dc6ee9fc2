import hashlib
import json
import shutil
import subprocess

import pytest
from huggingface_hub import hf_hub_download

from kvcluster import ModelSpec
from tests.builders import TINY_CONFIG

COMMIT = "c0ffee00" * 5
WEIGHTS, CODE = "model.safetensors", "modeling_mine.py"


def link(folder, name, content):
    if name == WEIGHTS:
        blob = hashlib.sha256(content).hexdigest()
    else:
        blob = subprocess.check_output(["git", "hash-object", "--stdin"], input=content)
        blob = blob.decode().strip()
    (folder / "../../blobs" / blob).write_bytes(content)
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(f"../../blobs/{blob}")
    return {"lfs_sha256" if name == WEIGHTS else "blob_id": blob}


def write_snapshot(cache, *, is_listed):
    repository = cache / "models--us--tiny"
    folder = repository / "snapshots" / COMMIT
    for each in (folder, repository / "blobs", repository / "trees"):
        each.mkdir(parents=True)
    files = {"config.json": json.dumps(TINY_CONFIG).encode(), WEIGHTS: b"old", CODE: b"scale = 1"}
    listing = {name: link(folder, name, content) for name, content in files.items()}
    if is_listed:
        (repository / "trees" / f"{COMMIT}.json").write_text(json.dumps({"files": listing}))
    return folder


@pytest.fixture(params=["listed", "unlisted"])
def snapshot(request, tmp_path):
    return write_snapshot(tmp_path, is_listed=request.param == "listed")


def identity(folder):
    return ModelSpec.from_hf(folder).weights


@pytest.mark.download
def test_a_real_snapshot_has_the_identity_of_its_hub_name():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    by_name = identity(name)
    weights = hf_hub_download(name, WEIGHTS, revision=by_name.removeprefix("commit:"))
    assert identity(weights.removesuffix(WEIGHTS)) == by_name


def test_a_snapshot_is_its_commit_and_a_copy_elsewhere_is_not(snapshot, tmp_path):
    (tmp_path / "latest").symlink_to(snapshot)
    assert identity(snapshot) == identity(tmp_path / "latest") == f"commit:{COMMIT}"
    assert identity(shutil.copytree(snapshot, tmp_path / COMMIT)).startswith("sha256:")


@pytest.mark.parametrize("name", [WEIGHTS, CODE, "added.safetensors"])
@pytest.mark.parametrize("keeps_link", [True, False])
def test_an_edited_snapshot_is_identified_by_its_content(snapshot, name, keeps_link):
    assert identity(snapshot) == f"commit:{COMMIT}"
    if not keeps_link:
        (snapshot / name).unlink(missing_ok=True)
    (snapshot / name).write_bytes(b"new")
    assert identity(snapshot).startswith("sha256:")


def test_a_link_to_another_commits_blob_is_noticed_by_the_listing(tmp_path):
    snapshot = write_snapshot(tmp_path, is_listed=True)
    link(snapshot, WEIGHTS, b"new")
    assert identity(snapshot).startswith("sha256:")
