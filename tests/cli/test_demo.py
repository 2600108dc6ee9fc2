import json
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from kvcluster.cli.demo_prompts import ANSWER_TOKENS, build_prompts
from tests.builders import BLOCK


def run_demo(*arguments, prelude=""):
    program = f"{prelude}\nfrom kvcluster.cli.main import main; main()"
    command = [sys.executable, "-c", program, "demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.download
def test_the_demo_pulls_a_long_prefix_and_prints_only_json():
    done = run_demo("--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["nodes"], report["index"], report["same_output"]) == (2, "redis", True)
    assert report["transport"] in ("tcp", "nccl")
    assert 1500 <= report["reused_tokens"] < report["prompt_tokens"]
    assert report["prompt_tokens"] - report["reused_tokens"] < 3 * BLOCK
    assert 4 * report["pool_bytes"] <= report["pulled_bytes"]
    assert {"cold_ttft_ms", "warm_ttft_ms"} <= report.keys()
    assert "Node 1 pulls" in done.stderr


@pytest.mark.download
@pytest.mark.slow
def test_prompts_fit_a_short_context_with_no_chat_template():
    first, second = build_prompts(AutoTokenizer.from_pretrained("distilbert/distilgpt2"), 1024)
    assert first != second
    assert first[:800] == second[:800]
    assert max(len(first), len(second)) + ANSWER_TOKENS <= 1024


@pytest.mark.slow
def test_a_model_that_is_not_there_gets_one_line(tmp_path):
    done = run_demo("--json", "--model", str(tmp_path / "nothing"))
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "nothing: No such file" in line


def test_missing_transformers_gets_one_line():
    done = run_demo(prelude="import sys; sys.modules['transformers'] = None")
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "kvcluster[transformers]" in line
