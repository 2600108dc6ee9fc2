"""Recognises a commit's folder in the Hugging Face hub's cache."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path


def snapshot_commit(folder: Path, digests: Mapping[str, str]) -> str | None:
    """Returns the commit that `folder` is a snapshot of, or None if it is none or was edited.

    `digests` has the SHA-256 of each file that matters, by its name in the folder.
    """
    folder = folder.resolve()
    commit = folder.name
    if folder.parent.name != "snapshots" or not re.fullmatch(r"[0-9a-f]{40}", commit):
        return None
    try:
        for name, digest in digests.items():
            # The hub names a large file by its SHA-256, and a small one as git does.
            blob = _blob_name(folder, name)
            if blob != (_git_name(folder / name) if len(blob) == len(commit) else digest):
                return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return commit


def _blob_name(folder: Path, name: str) -> str:
    """By the commit's listing, which not every download leaves, or else by the file's link."""
    repository = folder.parents[1]
    try:
        listing = (repository / "trees" / f"{folder.name}.json").read_bytes()
    except OSError:
        target = (folder / name).parent / (folder / name).readlink()
        return target.name if target.parent.samefile(repository / "blobs") else ""
    entry = json.loads(listing)["files"][name]
    return str(entry.get("lfs_sha256") or entry["blob_id"])


def _git_name(file: Path) -> str:
    content = file.read_bytes()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()
