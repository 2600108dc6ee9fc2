"""`check`, and the commands' failures. tests/deploy runs them on a Ray cluster."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from kvcluster.cli.deployments import check
from kvcluster.errors import PoolError
from tests.builders import BLOCK, TINY_PAGE_BYTES, fresh_request
from tests.deploy.commands import KVCLUSTER, error_of, output_of, write_config
from tests.engines.hybrid_models import build_hybrid, spec_of
from tests.in_process import InProcessCluster
from tests.redis_process import RedisProcess

# Ray would otherwise find, among the machine's processes, the cluster of another test.
WITH_NO_RAY_RUNNING = """
from unittest import mock
from kvcluster.cli.main import main
with mock.patch("ray._private.services.find_gcs_addresses", return_value=set()):
    main()
"""


def test_check_prints_the_resolved_config_without_the_password(tmp_path, dead_address):
    config = write_config(tmp_path, redis_url=f"redis://:hunter2@{dead_address}")
    report = json.loads(output_of(*KVCLUSTER, "check", config, "--json"))
    assert report["pool"].items() >= {"size": 4 << 20, "host_size": None, "device": "cpu"}.items()
    assert report["redis_url"] == f"redis://:***@{dead_address}"
    assert report["resolved"] == {
        "dtype": "bfloat16",
        "weights": "v1",
        "page_bytes": TINY_PAGE_BYTES,
        "tokens_per_shard": ((4 << 20) // TINY_PAGE_BYTES - 2) * BLOCK,
    }
    assert yaml.safe_load(output_of(*KVCLUSTER, "check", config)) == report


def test_check_counts_a_hybrids_states_against_its_capacity(tmp_path, redis_server, capsys):
    model = build_hybrid("qwen3_next")
    model.config.save_pretrained(tmp_path / "hybrid")
    settings = {"model": str(tmp_path / "hybrid"), "dtype": "float32", "boundary_interval": 32}
    check(Path(write_config(tmp_path, pool={"size": "128KiB"}, **settings)), as_json=True)
    resolved = json.loads(capsys.readouterr().out)["resolved"]
    grows = {name: band["grows"] for name, band in resolved["sub_pools"].items()}
    assert grows == {"full": "up", "state": "down"}

    tokens, options = resolved["tokens_per_shard"], {"model": spec_of(model)}
    with InProcessCluster(redis_server.url, 1, 128 << 10, **options) as shards:
        worker, request = shards.attach("a", node=0), fresh_request(2 * tokens)
        for position in sorted({tokens, *range(32, 2 * tokens, 32)}):
            worker.save(request, worker.empty_kv(position), tokens=position)
            if shards.counters(0).get("evictions"):
                break
    assert tokens < position <= tokens + 64


def test_check_refuses_a_host_tier_with_no_room(tmp_path):
    config = write_config(tmp_path, pool={"size": "4MiB", "host_size": 100})
    with pytest.raises(PoolError, match=r"pool\.host_size: no room"):
        check(Path(config), as_json=True)


@pytest.mark.parametrize(
    "command",
    [
        ["check"],
        pytest.param(["up", "--json"], marks=pytest.mark.slow),
        pytest.param(["up", "--local", "1"], marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pool": {"sise": "1GB"}}, "pool.sise: unknown key; did you mean size?"),
        ({"pool": {"size": "1KiB"}}, "a pool of 1 KiB"),
    ],
)
def test_a_wrong_config_is_one_line(tmp_path, dead_address, command, changes, cause):
    config = write_config(tmp_path, redis_url=dead_address, **changes)
    assert cause in error_of(*KVCLUSTER, *command, config, env={"RAY_ADDRESS": dead_address})


def test_an_unreachable_redis_is_one_line(tmp_path, dead_address):
    url = f"redis://:hunter2@{dead_address}"
    for command in (["up", write_config(tmp_path, redis_url=url)], ["status", "--redis-url", url]):
        line = error_of(*KVCLUSTER, *command, env={"RAY_ADDRESS": dead_address})
        assert f"Redis at redis://:***@{dead_address} is unavailable" in line
        assert "hunter2" not in line


def test_a_wrong_password_is_one_line(tmp_path):
    with RedisProcess(tmp_path, "--requirepass", "right") as server:
        url = f"redis://:hunter2@127.0.0.1:{server.port}"
        line = error_of(*KVCLUSTER, "status", "--redis-url", url)
    assert "password" in line
    assert "hunter2" not in line


@pytest.mark.slow
def test_a_dead_ray_address_is_one_line(tmp_path, redis_server, dead_address):
    config = write_config(tmp_path, redis_url=redis_server.url)
    line = error_of(*KVCLUSTER, "up", config, env={"RAY_ADDRESS": dead_address})
    assert f"no Ray cluster answers at RAY_ADDRESS={dead_address}" in line
    line = error_of(*KVCLUSTER, "down", env={"RAY_ADDRESS": f"http://{dead_address}"})
    assert "RAY_ADDRESS is a dashboard" in line


@pytest.mark.slow
def test_no_ray_cluster_is_one_line(tmp_path):
    env = {"RAY_TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
    line = error_of(sys.executable, "-c", WITH_NO_RAY_RUNNING, "status", env=env)
    assert "cannot join a Ray cluster" in line
    assert "KVCLUSTER_REDIS_URL" in line
