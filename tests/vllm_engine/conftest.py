import contextlib
import itertools
import os
import socket
import sys

import pytest

import kvcluster

pytest.register_assert_rewrite("tests.vllm_engine.models")

from tests.vllm_engine.engines import ENVIRONMENT, Engine, transfer_config  # noqa: E402
from tests.vllm_engine.families import write_model  # noqa: E402

os.environ.update(ENVIRONMENT)
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)


@pytest.fixture(scope="session", autouse=True)
def _offline():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("vLLM would listen on outside addresses; run make test-vllm", returncode=2)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    return (folder / f"{number}.log" for number in itertools.count())


@contextlib.contextmanager
def _starter(logs):
    with contextlib.ExitStack() as stack:

        def start(model, name, node, settings=None, prepare=(), wrap=dict, **options):
            """`prepare` are functions for the engine's process to call first. `wrap` turns our
            connector's config into the engine's."""
            transfer = wrap(transfer_config(name=name, node=node, **options))
            settings = {"kv_transfer_config": transfer} | (settings or {})
            if options.get("layer_wise"):
                settings = {"async_scheduling": False} | settings
            return stack.enter_context(Engine(name, model, next(logs), settings, prepare))

        yield start


@pytest.fixture
def start(logs):
    with _starter(logs) as starter:
        yield starter


@pytest.fixture(scope="module")
def start_shared(logs):
    with _starter(logs) as starter:
        yield starter


@pytest.fixture(scope="session")
def two_nodes():
    """The config has no model, and engines are told no address."""

    def start(size="64MiB", host_size=None, disk=(), **config):
        config |= {
            "pool": {"size": size, "host_size": host_size, "device": "cpu", **dict(disk)},
            "cache": {"pull": "always"},  # tiny models compute faster than any link
            "timeouts": {"index_s": 2, "call_s": 10},  # a busy test machine is no outage
        }
        return kvcluster.local(nodes=2, config=config)

    return start
