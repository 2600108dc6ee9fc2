"""A shard of this release serves the folders that earlier ones wrote.

fixtures/ has a shard's folder for each version of the format. Never write one again, and never
change the model or the prompts here: a failure means that users would lose their disks' contents,
or get invalidated pages back.

After raising `SLAB_FORMAT_VERSION`, run this file once with `KVCLUSTER_WRITE_FIXTURE=1`. That adds
the new version's archive, which you then commit.
"""

import hashlib
import os
import tarfile
from pathlib import Path

import pytest
import torch

from kvcluster import ModelSpec, Request
from kvcluster.disk.format import SLAB_FORMAT_VERSION
from tests.builders import checked_load
from tests.in_process import InProcessCluster

FIXTURES = Path(__file__).parent / "fixtures"
NAME, TOKENS = "fixture", 32
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "hidden_size": 8,
    "vocab_size": 1000,
    "dtype": "bfloat16",
}
SALTS = "kept", "invalidated", "saved again"


def cluster_on(redis_url, path):
    model, disk = ModelSpec.from_hf(MODEL, weights="v1"), {"disk_path": path, "disk_size": "2MiB"}
    return InProcessCluster(redis_url, 1, model=model, disk=disk, name=NAME, block_size=16)


def prompt(worker, salt, seed=""):
    """Its bytes come from a hash, since torch's generators may change."""
    kv = worker.empty_kv(TOKENS)
    for number, tensor in enumerate(each for layer in kv for each in layer):
        raw = tensor.view(torch.uint8)
        data = hashlib.shake_128(f"{salt} {seed} {number}".encode()).digest(raw.numel())
        raw.copy_(torch.tensor(list(data), dtype=torch.uint8).reshape(raw.shape))
    return Request(list(range(TOKENS + 1)), salt=salt), kv


def write_fixture(redis_url, scratch, archive):
    """The journal still lists the invalidated records, so only the ledger keeps them out."""
    with cluster_on(redis_url, scratch) as cluster:
        worker = cluster.attach("a")
        for salt in SALTS:
            worker.save(*prompt(worker, salt, seed="stale" if salt == "saved again" else ""))
            cluster.settle()
        for salt in SALTS[1:]:
            cluster.invalidate(salt=salt)
        worker.save(*prompt(worker, "saved again"))
        cluster.settle()

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "x:xz") as file:
        file.add(scratch / NAME, NAME, filter=anonymous)


@pytest.mark.parametrize("version", range(1, SLAB_FORMAT_VERSION + 1))
def test_it_serves_exact_bytes_and_nothing_that_was_invalidated(redis_server, tmp_path, version):
    archive = FIXTURES / f"format-{version}.tar.xz"
    is_missing = version == SLAB_FORMAT_VERSION and not archive.exists()
    if is_missing and os.environ.get("KVCLUSTER_WRITE_FIXTURE"):
        write_fixture(redis_server.url, tmp_path / "new", archive)
    with tarfile.open(archive) as file:
        file.extractall(tmp_path, filter="data")
    # The second life reads the header and the journal as the first one rewrote them.
    for _ in range(2):
        with cluster_on(redis_server.url, tmp_path) as cluster:
            worker = cluster.attach("a")
            hits = [checked_load(worker, *prompt(worker, salt)) for salt in SALTS]
            assert hits == [TOKENS, 0, TOKENS]
