import contextlib
import uuid

import pytest

from kvcluster.engines.transformers import attach
from tests.in_process import InProcessCluster


@pytest.fixture(scope="module")
def cluster(redis_server):
    with InProcessCluster(redis_server.url, pool_bytes=4 << 20) as running:
        yield running


@pytest.fixture
def attached(cluster):
    """Attaches a model to the module's cluster until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda model, node=0, **options: stack.enter_context(
            attach(cluster, model, name=uuid.uuid4().hex, node=node, **options)
        )
