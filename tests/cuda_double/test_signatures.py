"""The double has no name or parameter that the installed cupy lacks."""

import inspect
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from kvcluster.copy.gpu_copy import _Borrowed
from tests.cuda_double import arrays, cuda, driver, nccl, runtime

cupy = pytest.importorskip("cupy")


def real_parameters(function):
    """Cython puts a compiled function's signature in the first line of its docstring."""
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:
        listed = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1].replace("()", "")
        names = [each.split("=")[0].split()[-1] for each in listed.split(",") if each.strip()]
    return [name for name in names if name not in ("self", "cls")]


def own_parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def public(cls):
    return [name for name in vars(cls) if not name.startswith("_")]


@pytest.mark.parametrize(
    ("double", "real"),
    [
        (arrays, cupy),
        (cuda, cupy.cuda),
        (driver, cupy.cuda.driver),
        (runtime, cupy.cuda.runtime),
    ],
    ids=["cupy", "cuda", "driver", "runtime"],
)
def test_each_name_takes_the_leading_parameters_of_the_real_one(double, real):
    pairs = [(getattr(double, name), getattr(real, name)) for name in double.__all__]
    classes = [pair for pair in pairs if inspect.isclass(pair[0])]
    pairs += [(getattr(a, name), getattr(b, name)) for a, b in classes for name in public(a)]
    for ours, theirs in pairs:
        if isinstance(ours, int):
            assert ours == theirs
        elif callable(ours):
            names = own_parameters(ours)
            assert names == real_parameters(theirs)[: len(names)], ours


def test_nccls_names_and_signatures_are_in_cupys_module():
    """It reads the compiled module, which cannot be imported without NCCL's library."""
    compiled = Path(find_spec("cupy_backends.cuda.libs.nccl").origin).read_bytes().decode("latin-1")
    communicator = nccl.NcclCommunicator
    functions = {f"NcclCommunicator.{n}": getattr(communicator, n) for n in public(communicator)}
    functions |= {n: getattr(nccl, n) for n in ("NcclCommunicator", "groupStart", "groupEnd")}
    for name, function in functions.items():
        listed = re.search(rf"\0{name}\((?:self,? ?)?([^()\n]*)\)", compiled)[1]
        theirs = [each.split("=")[0].split()[-1] for each in listed.split(",") if each]
        names = own_parameters(function)
        assert names == theirs[: len(names)], name
    assert [name for name in nccl.__all__ if name not in compiled] == ["available"]


def test_cupy_does_not_destroy_a_borrowed_stream(monkeypatch):
    """With no driver a destroy would raise, and with one it would be given a false handle."""
    errors = []
    monkeypatch.setattr("sys.unraisablehook", errors.append)
    assert cupy.cuda.Stream.from_external(_Borrowed(0x1234)).ptr == 0x1234
    assert errors == []
