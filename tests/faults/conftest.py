import contextlib

import pytest

from tests.faults.farm import Farm


@pytest.fixture(scope="package", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def shared_farm(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Farm(stack, tmp_path_factory.mktemp("farm"), request.param)


@pytest.fixture
def farm(shared_farm):
    """Whatever the test breaks must mend by itself, and leave no lease behind."""
    yield shared_farm
    shared_farm.settle()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened
