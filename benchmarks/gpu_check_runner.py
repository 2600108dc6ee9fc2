"""Runs commands within time limits, and leaves none of their processes behind."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import psutil

ROOT = Path(__file__).resolve().parents[1]
_TAIL_LINES = 40
_LINE_LENGTH = 400
_POLL_S = 0.5
_CLEAN_UP_S = 2.0


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    limit_s: float
    must_print: str = ""
    """A pattern that shows that it did some work, since doing none may exit with 0 too."""
    prints_json: bool = False
    skip_reason: str = ""


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "failed", "skipped"]
    seconds: float = 0.0
    reason: str = ""
    log: str | None = None
    log_tail: list[str] = field(default_factory=list)
    result: Any = None
    """What a step with `prints_json` printed."""


@dataclass(frozen=True)
class Runner:
    logs: Path
    deadline: float
    """By `time.monotonic`. It cuts short any step's own limit."""
    width: int
    env: Mapping[str, str]

    def side_by_side(self, steps: Sequence[Step]) -> Iterator[Outcome]:
        """Runs `width` steps at a time, and yields an outcome once its processes are gone."""
        waiting, running = deque(steps), list[_Running]()
        try:
            while waiting or running:
                while waiting and len(running) < self.width:
                    started = self._start(waiting.popleft())
                    if isinstance(started, Outcome):
                        yield started
                    else:
                        running.append(started)
                if running:
                    time.sleep(_POLL_S)
                ended = [each for each in running if each.is_over()]
                _end(ended)
                running = [each for each in running if each not in ended]
                yield from (each.outcome() for each in ended)
        finally:
            _end(running)

    def _start(self, step: Step) -> "_Running | Outcome":
        if step.skip_reason:
            return Outcome(step.name, "skipped", reason=step.skip_reason)
        if (left_s := self.deadline - time.monotonic()) <= 0:
            return Outcome(step.name, "failed", reason="no time was left to start it")
        try:
            return _Running(step, min(step.limit_s, left_s), self.logs, self.env)
        except OSError as error:
            return Outcome(step.name, "failed", reason=f"it did not start: {error}")


class _Running:
    def __init__(self, step: Step, limit_s: float, logs: Path, env: Mapping[str, str]) -> None:
        self._step = step
        self._limit_s = limit_s
        self._log = logs / f"{re.sub(r'[^a-zA-Z0-9_-]+', '-', step.name)}.log"
        self._output = self._log.with_suffix(".json") if step.prints_json else self._log
        for path in (self._log, self._output):
            path.unlink(missing_ok=True)
        with self._log.open("a") as log, self._output.open("a") as output:
            self._process = subprocess.Popen(
                step.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                env=env,
                cwd=ROOT,
                start_new_session=True,
            )
        self._began_at = time.monotonic()
        self._seconds = 0.0
        self._status: int | None = None
        self.descendants: set[psutil.Process] = set()
        """All that were ever seen, since one in a session of its own outlives its parent."""

    def is_over(self) -> bool:
        self._status = self._process.poll()
        self._seconds = time.monotonic() - self._began_at
        if self._status is None:
            self._note_descendants()
        return self._status is not None or self._seconds > self._limit_s

    def kill(self) -> None:
        if self._process.returncode is None:
            self._note_descendants()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            self._process.wait(_CLEAN_UP_S)

    def outcome(self) -> Outcome:
        step, printed = self._step, self._output.read_text(errors="replace")
        reason, result = "", None
        if self._status is None:
            reason = f"it was still running after {self._limit_s:.0f} s"
        elif self._status:
            reason = f"its exit status was {self._status}"
        elif not re.search(step.must_print, printed):
            reason = f"its output lacks {step.must_print!r}"
        if step.prints_json:
            try:
                result = json.loads(
                    printed[max(printed.find("{\n"), 0) :]
                )  # a library may log first
            except ValueError:
                reason = reason or "it printed no JSON"
        lines = self._log.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
        return Outcome(
            step.name,
            "failed" if reason else "passed",
            round(self._seconds, 1),
            reason,
            str(self._log),
            [line[:_LINE_LENGTH] for line in lines],
            result,
        )

    def _note_descendants(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.descendants.update(psutil.Process(self._process.pid).children(recursive=True))


def _end(steps: Sequence[_Running]) -> None:
    """A local cluster's keeper first gets a moment to stop its processes and remove its files."""
    for step in steps:
        step.kill()
    left = _await_exit([process for step in steps for process in step.descendants])
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil checks that the id is still this process's
    _await_exit(left)


def _await_exit(processes: list[psutil.Process]) -> list[psutil.Process]:
    deadline = time.monotonic() + _CLEAN_UP_S
    while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return processes


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
