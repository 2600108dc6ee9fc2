import contextlib
import uuid

import pytest

from kvcluster.engines.transformers import attach
from tests.engines.hybrid_models import spec_of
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


@pytest.fixture
def pair(redis_server):
    """Starts a cluster for this model's geometry, and attaches the model on both its nodes."""
    with contextlib.ExitStack() as stack:

        def start(model, layer_wise=False, **settings):
            own = InProcessCluster(redis_server.url, model=spec_of(model), **settings)
            stack.enter_context(own)
            return own, *(
                stack.enter_context(attach(own, model, name=name, node=n, layer_wise=layer_wise))
                for n, name in enumerate("ab")
            )

        yield start
