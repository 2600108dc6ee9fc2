import shutil
import sysconfig
from pathlib import Path

import pytest

from kvcluster.copy import host_copy


@pytest.fixture(params=["cached", "streamed", "numpy"])
def each_host_copy(request, monkeypatch):
    """Sends copies of any size down one of the three paths."""
    if request.param == "numpy":
        monkeypatch.setattr(host_copy, "_compiled", None)
        return
    if not (shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()):
        pytest.skip("needs a C compiler and Python's headers")
    assert host_copy.is_compiled()
    monkeypatch.setattr(host_copy, "_STREAMED_BYTES", 0 if request.param == "streamed" else 1 << 60)
