"""A vLLM OpenAI server on loopback, as a child process."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.race import BenchmarkError

API_SERVER = "vllm.entrypoints.openai.api_server"
_START_S = 600.0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


class Child:
    """A process that serves on `port`, and is killed with its descendants when the block ends."""

    def __init__(
        self, command: Sequence[str], port: int, log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.port = port
        self.log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(command, stdout=file, stderr=file, env=env)

    def wait(self) -> Self:
        deadline = time.monotonic() + _START_S
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError(f"a server did not start: {self.log.read_text()[-4000:]}")
            time.sleep(0.2)
        return self

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def _is_ready(self) -> bool:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        segments: set[str] = set()  # vLLM's queues, which only a clean exit would remove
        for each in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                maps = Path(f"/proc/{each.pid}/maps").read_text()
                segments.update(re.findall(r"/dev/shm/psm_\w+$", maps, re.MULTILINE))
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        self._process.wait()
        for segment in segments:
            Path(segment).unlink(missing_ok=True)


class Server(Child):
    def __init__(
        self,
        arguments: Sequence[str],
        log: Path,
        python: str = sys.executable,
        env: Mapping[str, str] | None = None,
        port: int | None = None,
        module: str = API_SERVER,
    ) -> None:
        """`arguments` are those of `vllm serve`."""
        port = port or free_port()
        serve = [python, "-m", module, "--model", *arguments]
        super().__init__([*serve, "--host=127.0.0.1", f"--port={port}"], port, log, env)

    def open(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """A POST if there is a body."""
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/{path}",
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        return urllib.request.urlopen(request, timeout=_START_S)

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        with self.open(f"v1/{path}", body) as reply:
            return json.load(reply)

    def _is_ready(self) -> bool:
        health = f"http://127.0.0.1:{self.port}/health"
        with contextlib.suppress(OSError), urllib.request.urlopen(health, timeout=5):
            return True
        return False
