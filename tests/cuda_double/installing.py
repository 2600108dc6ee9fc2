"""Puts the double in the place of cupy, torch's CUDA calls and the driver."""

import contextlib
import ctypes
import gc
import sys
import threading
import weakref
from collections import defaultdict
from types import SimpleNamespace

import pytest

from kvcluster.copy import gpu_copy, kernels
from kvcluster.copy import torch_cuda as products_torch_cuda
from kvcluster.memory import gpus
from tests.cuda_double import arrays, cuda, driver, nccl, torch_cuda
from tests.cuda_double.machine import running_thread

MODULES = {"cupy": arrays, "cupy.cuda": cuda, "cupy.cuda.nccl": nccl}


@contextlib.contextmanager
def installed(machine):
    with pytest.MonkeyPatch.context() as patch, _without_automatic_collection():
        for name, module in MODULES.items():
            patch.setitem(sys.modules, name, module)
        loader = vars(ctypes) | {"CDLL": lambda name: driver.Library(machine)}
        patch.setattr(gpus, "ctypes", SimpleNamespace(**loader))
        torch = SimpleNamespace(cuda=torch_cuda.cuda, empty=torch_cuda.empty)
        patch.setattr(products_torch_cuda, "torch", torch)
        patch.setattr(products_torch_cuda, "ordinal_of", torch_cuda.ordinal_of)
        patch.setattr(gpu_copy, "_idle_stages", defaultdict(list))
        patch.setattr(threading.Thread, "start", _inheriting_the_process(threading.Thread.start))
        patch.setattr(weakref, "finalize", _Finalizer)
        _forget_the_gpus()
        try:
            yield
        finally:
            gpu_copy._idle_stages.clear()
            gc.collect()
            _forget_the_gpus()


def _forget_the_gpus():
    gpus.visible_gpus.cache_clear()
    kernels.compiled.cache_clear()


@contextlib.contextmanager
def _without_automatic_collection():
    """A finalizer must not interrupt the double. Freezing makes `gc.collect` quick."""
    gc.disable()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.enable()


def _on_a_new_thread(function):
    """Binds a function to the calling thread's process, if it has one."""
    thread = running_thread()
    return thread.process.new_thread()(function) if thread else function


def _inheriting_the_process(start):
    def start_in_this_process(thread):
        if running_thread():
            thread.run = _forgetting_itself(thread, _on_a_new_thread(thread.run))
        start(thread)

    return start_in_this_process


def _forgetting_itself(thread, run):
    """Otherwise a thread that has ended would be a reference cycle."""

    def run_once():
        del thread.run
        run()

    return run_once


class _Finalizer(weakref.finalize):
    """It may run on any thread, so it gets the worst: one that has no context yet."""

    __slots__ = ()

    def __init__(self, obj, func, /, *args, **kwargs):
        super().__init__(obj, _on_a_new_thread(func), *args, **kwargs)
