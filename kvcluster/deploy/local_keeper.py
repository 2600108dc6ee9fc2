"""The process that owns a local cluster, and removes every trace of it.

Run as `local_keeper.py PARENT_PID SCRATCH COMMAND...`. It has its own session, so Ctrl-C does
not interrupt it, and it cleans up on a signal or once the parent has gone, even by SIGKILL.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def main() -> None:
    parent, scratch, *command = sys.argv[1:]
    stops: list[int] = []
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda received, _: stops.append(received))
    # Orphans become our children, and so stay findable.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        starter = subprocess.Popen(command, close_fds=False)
        while not stops and os.getppid() == int(parent) and starter.pid not in _reap():
            time.sleep(0.05)
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.01)
            _reap()
        shutil.rmtree(scratch, ignore_errors=True)


def _reap() -> list[int]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(pid)
    return ended


if __name__ == "__main__":
    main()
