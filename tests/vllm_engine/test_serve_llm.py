"""The Ray Serve LLM example, with two real replicas behind the router."""

import re
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kvcluster.config.files import load_config
from kvcluster.deploy.entry import start_local
from kvcluster.engines.vllm.releases.engine import RELEASE
from tests.deploy.commands import output_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve_llm.py"


def write_chat_model(folder):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    # Sampling from the whole vocabulary would take Triton's interpreter seconds.
    tokenizer = tokenizer.train_new_from_iterator(["These are long notes about"], 300)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", num_hidden_layers=1, vocab_size=len(tokenizer), **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.every_release
@pytest.mark.skipif(RELEASE != (0, 34), reason="ray[llm] pins vLLM 0.34")
def test_a_follow_up_turn_goes_to_the_replica_that_has_it(tmp_path):
    model = write_chat_model(tmp_path)
    config = {
        "pool": {"size": "16MiB", "device": "cpu"},
        "placement": {"shards_per_node": 2},
        # So a turn that went to the other replica would pull, and nothing else moves pages.
        "cache": {"pull": "always", "spill": False},
        "timeouts": {"index_s": 5, "call_s": 10, "heartbeat_s": 3},  # a busy machine is no outage
    }
    cluster, processes = start_local(None, 1, load_config(config), dashboard=False)
    with cluster:
        # Serve passes over a replica that is slow to give its queue's length.
        patience = {"RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "10"}
        printed = output_of(sys.executable, EXAMPLE, model, env=processes.ray_variables | patience)
        shards = cluster.status()["shards"]
    reused = [int(each) for each in re.findall(r"reused (\d+) of", printed)]
    assert len(reused) == 12
    assert max(reused[:4]) <= 32 < 192 <= min(reused[4:])
    assert [shard["pages"] > 0 for shard in shards] == [True, True]
    assert [name for shard in shards for name in shard["counters"] if "pulled" in name] == []
