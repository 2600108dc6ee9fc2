"""Counts the CPU time that any connector's calls take on vLLM's own threads.

An engine names this module as its `kv_connector_module_path`, and gets the real connector's class
with a clock around each method. Each process keeps its total in a file of `FOLDER_VARIABLE`.
"""

import functools
import inspect
import os
import threading
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

FOLDER_VARIABLE = "BENCHMARK_HOOK_TIMES"
_VLLM = "vllm.distributed.kv_transfer.kv_connector"

_depth = 0


def seconds_in_hooks(folder: Path) -> float:
    return sum(int(np.fromfile(path, np.int64)[0]) for path in folder.iterdir()) / 1e9


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    """Counts only on a process's main thread, where vLLM schedules or computes."""

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        global _depth
        if _depth or threading.current_thread() is not threading.main_thread():
            return method(*arguments, **options)
        total, _depth, began = _total(os.getpid()), 1, time.thread_time_ns()
        try:
            return method(*arguments, **options)
        finally:
            elapsed, _depth = time.thread_time_ns() - began, 0
            total[0] += elapsed

    return call


@functools.cache
def _total(pid: int) -> Any:
    return np.memmap(Path(os.environ[FOLDER_VARIABLE], str(pid)), np.int64, "w+", shape=1)


@functools.cache
def __getattr__(name: str) -> Any:
    if not name.endswith("Connector"):
        raise AttributeError(name)
    if name == "KVClusterConnector":
        connector = import_module("kvcluster.engines.vllm").KVClusterConnector
    else:
        factory = import_module(f"{_VLLM}.factory").KVConnectorFactory
        connector = factory.get_connector_class_by_name(name)
    for method, function in list(vars(connector).items()):
        if inspect.isfunction(function) and not method.startswith("_"):
            setattr(connector, method, timed(function))
    return connector
