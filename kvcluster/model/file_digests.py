"""SHA-256 of large files, computed once for all of a user's processes and kept for the next."""

import contextlib
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock

from kvcluster.errors import ModelError

_NUM_READERS = 8
_NUM_SAMPLES = 16
_SAMPLE_BYTES = 4096
# Two writes this close together may get one change time, by the file system's precision.
_FINE_TICK_S, _COARSE_TICK_S = 0.02, 2.0


def digest_files(folder: Path, names: Sequence[str]) -> list[str]:
    """Returns each file's SHA-256 in hex. Raises `ModelError` if one is unreadable or changing.

    A file is read again once its inode, size, times or sampled bytes differ. No program can set
    a change time back, and the samples are for images and mounts that do not keep one.
    """
    with _locked_record(folder) as record, ThreadPoolExecutor(_NUM_READERS) as readers:
        known = _read_record(record)
        entries = list(readers.map(lambda name: _entry(folder / name, known.get(name)), names))
        if record and (latest := dict(zip(names, entries, strict=True))) != known:
            with contextlib.suppress(OSError):  # a torn record reads as none
                record.write_text(json.dumps(latest))
    return [digest for _, digest in entries]


def _entry(file: Path, known: Any) -> list[str]:
    """Returns the file's stamp and its digest."""
    try:
        with file.open("rb") as content:
            stamp = _stamp(content.fileno())
            match known:
                case [str(known_stamp), str(digest)] if known_stamp == stamp:
                    return [stamp, digest]
            # After this, any write changes the stamp.
            has_fraction = os.fstat(content.fileno()).st_ctime_ns % 10**9
            time.sleep(_FINE_TICK_S if has_fraction else _COARSE_TICK_S)
            digest = hashlib.file_digest(content, "sha256").hexdigest()
            if _stamp(content.fileno()) != stamp:
                raise ModelError(f"{file} changed while it was read")
            return [stamp, digest]
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}") from None


def _stamp(descriptor: int) -> str:
    stat = os.fstat(descriptor)
    samples = hashlib.sha256()
    for offset in range(0, stat.st_size, max(stat.st_size // _NUM_SAMPLES, _SAMPLE_BYTES)):
        samples.update(os.pread(descriptor, _SAMPLE_BYTES, offset))
    return (
        f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {samples.hexdigest()}"
    )


@contextlib.contextmanager
def _locked_record(folder: Path) -> Iterator[Path | None]:
    """Yields the file that holds the folder's digests, or None if there is nowhere to write."""
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for home in (Path(cache, "kvcluster", "digests"), None):
        try:
            home = home or Path(tempfile.gettempdir(), f"kvcluster-digests-{os.getuid()}")
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            stat = home.lstat()
            if stat.st_uid != os.getuid() or stat.st_mode & 0o022:
                continue  # another user could make two checkpoints look alike
            lock = FileLock(home / f"{name}.lock").acquire()
        except (OSError, NotImplementedError):
            continue
        with lock:
            yield home / f"{name}.json"
        return
    yield None


def _read_record(record: Path | None) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if record and isinstance(known := json.loads(record.read_bytes()), dict):
            return known
    return {}
