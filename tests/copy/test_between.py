import numpy as np
import pytest

from kvcluster.copy.between import copy_between
from kvcluster.errors import PoolError
from kvcluster.memory.host import HostMemory
from kvcluster.memory.medium import Slots

pytestmark = pytest.mark.usefixtures("each_host_copy")


def test_pages_are_copied_between_media():
    theirs, ours = HostMemory.allocate(8), HostMemory.allocate(8)
    theirs.array[:] = range(1, 9)
    copy_between(Slots(theirs, [0, 2, 6], 2), Slots(ours, [4, 6, 0], 2))
    assert ours.array.tolist() == [7, 8, 0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize(("source", "target"), [(7, 4), (-4, 4), (4, 7), (4, -4)])
def test_a_page_outside_its_medium_is_refused_before_any_is_written(source, target):
    theirs, ours = HostMemory.allocate(8), HostMemory.allocate(8)
    theirs.array[:] = np.arange(1, 9)
    with pytest.raises(PoolError, match="outside"):
        copy_between(Slots(theirs, [0, source], 2), Slots(ours, [0, target], 2))
    assert not ours.array.any()
