import contextlib
import uuid

import pytest

from tests.in_process import InProcessCluster, room_for
from tests.shard.disk.prompts import POOL_PAGES


@pytest.fixture
def start(redis_server, tmp_path):
    """Starts clusters that share a name and a folder, as the lives of one deployment do."""
    name = uuid.uuid4().hex
    with contextlib.ExitStack() as stack:

        def start(nodes=1, disk=None, **options):
            disk = {"disk_path": tmp_path, "disk_size": "8MiB"} | (disk or {})
            options = {"name": name, "pool_bytes": room_for(POOL_PAGES)} | options
            cluster = InProcessCluster(redis_server.url, nodes, disk=disk, **options)
            return stack.enter_context(cluster)

        yield start
