"""Engines that the connector cannot serve, and releases of vLLM that it does not know."""

import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

from benchmarks.vllm_server import free_port
from kvcluster.client.adapters import ClusterControls
from kvcluster.engines.vllm.releases.engine import RELEASE
from kvcluster.errors import ConfigError
from tests.builders import eventually
from tests.vllm_engine.engines import BLOCK, SERVER, SETTINGS, forget, transfer_config
from tests.vllm_engine.families import FAMILIES
from tests.vllm_engine.models import assert_same, fresh_prompt
from tests.vllm_engine.other_connectors import together

NO_ROOM = "holds no page"
ORPHANED = together(transfer_config()) | {"kv_role": "kv_producer"}
EXTERNAL = {"distributed_executor_backend": "external_launcher", "tensor_parallel_size": 2}


def build_config(family, folder, **settings):
    """It is vLLM's first step, and starts no worker."""
    model, own = FAMILIES[family].write(folder)
    for weights in folder.rglob("*.safetensors"):
        weights.unlink()
    settings = SETTINGS | {"kv_transfer_config": transfer_config()} | own | settings
    settings["kv_transfer_config"] = KVTransferConfig(**settings["kv_transfer_config"])
    with mock.patch.dict(os.environ, RANK="0"):  # which also undoes what vLLM sets
        return EngineArgs(model=str(model), **settings).create_engine_config()


@pytest.mark.every_release
@pytest.mark.parametrize(
    ("family", "settings", "remedy"),
    [
        ("lfm2", {"enable_prefix_caching": False}, "--enable-prefix-caching"),
        ("gemma3", {"kv_transfer_config": transfer_config(layer_wise=True)}, "remove layer_wise"),
        ("pipeline", {"kv_transfer_config": transfer_config(layer_wise=True)}, "-parallel-size 1"),
        ("gemma3", {"kv_transfer_config": transfer_config(layerwise=True)}, "layerwise"),
        pytest.param(
            *("gemma3", {"kv_transfer_config": ORPHANED}, '"kv_both" on the MultiConnector'),
            marks=pytest.mark.skipif(RELEASE >= (0, 34), reason="it reads its children's roles"),
        ),
        ("gemma3", EXTERNAL, "--distributed-executor-backend mp"),
    ],
)
def test_a_refusal_comes_before_the_weights_load(tmp_path, family, settings, remedy):
    with pytest.raises((ConfigError, ValueError), match=remedy):
        build_config(family, tmp_path, **settings)


@pytest.mark.every_release
def test_a_draft_is_refused_only_where_vllm_ignores_its_look_ahead(tmp_path):
    if RELEASE >= (0, 34):
        assert build_config("eagle", tmp_path).speculative_config.method == "eagle"
    else:
        with pytest.raises((ConfigError, ValueError), match=r"use vLLM 0\.34 or later"):
            build_config("eagle", tmp_path)


def test_a_server_that_is_refused_after_its_workers_started_exits(two_nodes, llama):
    """Only the deployment can tell that its pools have no room for this engine's page."""
    flags = [
        *(f"--model={llama}", "--tensor-parallel-size=2", "--skip-tokenizer-init"),
        *("--enforce-eager", "--kv-cache-memory-bytes=16M", f"--port={free_port()}"),
        *("--block-size=128", "--dtype=float32", "--host=127.0.0.1"),
        f"--kv-transfer-config={json.dumps(transfer_config(node=0))}",
    ]
    with two_nodes("16KiB"):
        server = [sys.executable, "-m", SERVER, *flags]
        # It returns once the workers too have ended, since they hold the pipe.
        ended = subprocess.run(server, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert ended.returncode != 0
    assert NO_ROOM in ended.stdout, ended.stdout[-4000:]


def pretend_a_later_release():
    import vllm

    vllm.__version__ = "0.99.0"
    assert "kvcluster.engines.vllm.connector" not in sys.modules
    sys.modules.pop("kvcluster.engines.vllm.releases.engine", None)


def move_the_block_pool():
    """Something that the connector reads has gone."""
    from kvcluster.engines.vllm import scheduler_half

    mock.patch.object(scheduler_half, "TaintedBlocks", side_effect=AttributeError("moved")).start()


def move_the_model():
    from kvcluster.engines.vllm import rank_setup

    mock.patch.object(rank_setup, "LiveWeights", side_effect=AttributeError("moved")).start()


def test_an_untested_release_is_named_and_serves_uncached_if_it_does_not_fit(
    two_nodes, start, llama
):
    with two_nodes() as cluster:
        fitting = start(llama, "fitting", 0, prepare=[pretend_a_later_release])
        misfits = [
            start(llama, move.__name__, 1, prepare=[pretend_a_later_release, move])
            for move in (move_the_block_pool, move_the_model)
        ]
        fitting.await_attachment(cluster)
        cold = fitting.ask(prompt := fresh_prompt(2 * BLOCK + 1))
        fitting.call(forget)
        assert fitting.ask(prompt).cached == 2 * BLOCK
        for engine in misfits:
            assert_same(answer := engine.ask(prompt), cold)
            assert answer.cached == 0
            assert engine.log().count("serves uncached") == 1
        for engine in (fitting, *misfits):
            assert engine.log().count("not on 0.99.0") == 1


def test_an_engine_logs_why_a_deployment_that_came_later_refuses_it(two_nodes, start, llama):
    engine = start(llama, "a", 0)
    cold = engine.ask(prompt := fresh_prompt(BLOCK + 1))
    assert engine.log().count("kvcluster is unavailable") == 1
    with two_nodes("16KiB") as cluster:
        eventually(lambda: re.search(f"unavailable.*{NO_ROOM}", engine.log()))
        shards = ClusterControls(cluster).live_shards
        eventually(lambda: NO_ROOM in shards()[0].stats.refused_workers.get("a", ""))
        engine.call(forget)
        assert engine.ask(prompt) == cold
