"""A shard's private folder under `pool.disk_path`, locked for as long as it is open."""

import fcntl
import os
import weakref
from pathlib import Path

from kvcluster.errors import DiskError


class FolderInUseError(DiskError):
    """Another process has it, which may be this shard's predecessor on its way out."""


class Folder:
    def __init__(self, disk_path: Path, *names: str) -> None:
        """Makes the folders that are missing, but not the parent of `disk_path`. A mistyped or
        unmounted path would otherwise fill the root filesystem."""
        self.path = disk_path.joinpath(*names)
        if not disk_path.parent.is_dir():
            raise DiskError(f"there is no folder {disk_path.parent}; mount or create it")
        for depth in range(len(names) + 1):
            disk_path.joinpath(*names[:depth]).mkdir(0o700, exist_ok=True)
        self.descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        try:
            self._claim()
        except BaseException:
            self.close()
            raise

    def open(self, name: str, flags: int = 0) -> int:
        """Returns a descriptor of a private file, which it creates if need be."""
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        descriptor = os.open(name, flags, 0o600, dir_fd=self.descriptor)
        os.fchmod(descriptor, 0o600)
        return descriptor

    def _claim(self) -> None:
        if os.fstat(self.descriptor).st_uid != os.geteuid():
            raise DiskError("it belongs to another user")
        os.fchmod(self.descriptor, 0o700)
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderInUseError(
                "another shard is using it; give each deployment its own name, "
                "and each Ray node its own folder"
            ) from None
