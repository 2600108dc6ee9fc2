import pytest

from kvcluster.deploy.local import LocalCluster


@pytest.fixture(scope="package")
def ray_cluster():
    """Two running Ray nodes with no deployment. `ray_variables` is the environment to join them."""
    cluster = LocalCluster(2, None, None, dashboard=True)
    yield cluster
    cluster.close()
