from kvcluster.protocol.records import Placement
from kvcluster_actors.disks import DiskProgress, Disks
from kvcluster_actors.shard import ShardState
from tests.builders import eventually

PLACEMENT = Placement(node=0, node_id="a" * 8, slot=0, gpu=None)


def heard(disks, incarnation):
    state = ShardState(None, None, incarnation, is_disk_settling=True)
    disks.hear(PLACEMENT, state, progress := DiskProgress())
    return progress


def test_a_disk_that_never_opens_is_awaited_once_in_each_life_of_its_shard():
    disks = Disks(start_s=1)
    assert heard(disks, b"first") == DiskProgress(settling={"node0-cpu0"})
    late = DiskProgress(troubles={"node0-cpu0": "its disk is not ready after 0.5 s"})
    eventually(lambda: heard(disks, b"first") == late)
    assert heard(disks, b"second") == DiskProgress(settling={"node0-cpu0"})
