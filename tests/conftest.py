import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import kvcluster
from kvcluster.memory.gpus import visible_gpus
from tests.builders import tiny_model
from tests.redis_process import RedisProcess

# Every Ray cluster here comes from local mode. This keeps a test that joins one on loopback too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
for variable in ("RAY_ADDRESS", "KVCLUSTER_REDIS_URL"):
    os.environ.pop(variable, None)

# Threads that spin for each other crawl while Ray has the cores, and tiny models need only one.
torch.set_num_threads(1)
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (visible_gpus() and importlib.util.find_spec("cupy")):
        pytest.skip("needs a GPU and cupy")


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    """Shared: use a deployment name of your own, and do not stop or flush it."""
    with RedisProcess(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def cluster():
    """Two real Ray nodes with two shards each, for `tiny_model`. Shared: close your workers."""
    config = {"pool": {"size": "4MiB", "device": "cpu"}, "placement": {"shards_per_node": 2}}
    with kvcluster.local(tiny_model(), nodes=2, config=config) as running:
        yield running
