"""An object in a process of its own, which may run under another environment's Python."""

import contextlib
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from benchmarks.race import BenchmarkError, Contender

_PATIENCE_S = 300


class Apart:
    """`Apart("module.Class", arguments, log)`. It starts in the background."""

    def __init__(
        self,
        target: str,
        arguments: tuple[object, ...],
        log: Path,
        python: str = sys.executable,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.seconds = 0.0
        """How long the last call took in that process, without the trip there and back."""
        self._log = log
        ours, theirs = socket.socketpair()
        with theirs, log.open("w") as file:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.apart", str(theirs.fileno())],
                stdout=file,
                stderr=file,
                env=env,
                cwd=Path(__file__).parents[1],
                pass_fds=[theirs.fileno()],
            )
        self._pipe = Connection(ours.detach())
        self._pipe.send((target, arguments))

    def call(self, method: str, *arguments: object) -> Any:
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send((method, arguments))
            if self._pipe.poll(_PATIENCE_S):
                result, self.seconds = self._pipe.recv()
                return result
        tail = self._log.read_text(errors="replace")[-1000:]
        raise BenchmarkError(f"{self._log.stem} failed: {tail}")

    def contender(self, method: str, *arguments: object) -> Contender:
        """The object must also have `prepare` and `is_correct`."""
        return Contender(
            lambda: self.call(method, *arguments),
            lambda: self.call("prepare"),
            lambda: bool(self.call("is_correct")),
            own_seconds=lambda: self.seconds,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        try:
            self._process.wait(10)  # so that it can remove its shared memory
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _serve(pipe: Connection) -> None:
    target, arguments = pipe.recv()
    module, _, name = target.rpartition(".")
    with contextlib.closing(getattr(import_module(module), name)(*arguments)) as served:
        while True:
            try:
                method, arguments = pipe.recv()
            except EOFError:
                return
            start = time.perf_counter()
            result = getattr(served, method)(*arguments)
            pipe.send((result, time.perf_counter() - start))


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as parent:
        try:
            _serve(parent)
        except Exception:
            traceback.print_exc()  # before the parent sees the pipe close, and reads the log
            sys.exit(1)
