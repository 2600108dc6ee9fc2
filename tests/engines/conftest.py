import contextlib
import uuid

import pytest

from kvcluster.engines.transformers import attach


@pytest.fixture
def attached(cluster):
    """Attaches a model to the shared cluster until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda model, node=0, shard=0, **options: stack.enter_context(
            attach(cluster, model, name=uuid.uuid4().hex, node=node, shard=shard, **options)
        )
