"""The request router and its example, on a real Ray Serve with two replicas."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from kvcluster.config.files import load_config
from kvcluster.deploy.entry import start_local
from tests.deploy.commands import output_of
from tests.engines.models import build_model

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve_chat.py"
DRIVER = Path(__file__).with_name("serve_driver.py")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    build_model(dtype=torch.float32).save_pretrained(folder / "model")
    config = load_config(
        {
            "pool": {"size": "8MiB", "device": "cpu"},
            "placement": {"shards_per_node": 2},
            # A busy test machine must not look like an outage.
            "timeouts": {"index_s": 5, "call_s": 10, "heartbeat_s": 3},
        }
    )
    cluster, processes = start_local(None, 1, config, dashboard=False)
    with cluster:
        command = sys.executable, DRIVER, EXAMPLE, folder / "model", folder / "gate"
        # Serve passes over a replica that is slow to give its queue's length.
        patience = {"RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "10"}
        *printed, last = output_of(*command, env=processes.ray_variables | patience).splitlines()
    return json.loads(last) | {"printed": printed}


def test_follow_up_turns_go_to_the_replica_that_holds_them(seen):
    first, later = seen["turns"][:4], seen["turns"][4:]
    assert len({turn["replica"] for turn in first}) == 2
    assert [turn["replica"] for turn in later] == [first[turn["chat"]]["replica"] for turn in later]
    assert [turn["reused_tokens"] for turn in first] == [0] * 4
    assert min(turn["reused_tokens"] for turn in later) >= 400


def test_once_it_is_overloaded_the_other_replica_takes_them_and_pulls(seen):
    holder = seen["turns"][0]["replica"]
    assert seen["stuck"]["replica"] == holder != seen["overloaded"]["replica"]
    assert seen["overloaded"]["reused_tokens"] >= 400


def test_a_call_without_a_request_is_still_served(seen):
    assert seen["unkeyed"]["tokens"][:3] == [3, 4, 5]


def test_the_example_reuses_each_history(seen):
    reused = [int(each) for each in re.findall(r"reused (\d+) of", "\n".join(seen["printed"]))]
    assert len(reused) == 6
    assert max(reused[:2]) < 32 < 640 < min(reused[2:])
