import json
import sys

import pytest

from kvcluster.cli.main import main
from tests.builders import TINY_CONFIG


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """The folder's weight file is a broken link, so any attempt to read it fails."""
    (tmp_path / "model.safetensors").symlink_to(tmp_path / "absent")

    def run(options, **changes):
        (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG | changes))
        monkeypatch.setattr(sys, "argv", ["kvcluster", "plan", str(tmp_path), *options.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("options", "entry_bytes"),
    [("", 128), ("--tp 2", 64), ("--tp 4", 64), ("--dtype fp8", 64), ("--dtype float32", 256)],
)
def test_one_ranks_bytes_and_the_tokens_that_fit(plan, options, entry_bytes):
    code, out, err = plan(f"--json --pool 1536KiB {options}")
    report = json.loads(out)
    assert (code, err, report["vocab_size"]) == (0, "", 1000)
    assert report["groups"] == [
        {"kind": "full", "layers": 2, "window": None, "entry_bytes": entry_bytes}
    ]
    assert report["tokens"] == 1536 * 1024 // entry_bytes


def test_a_prompt_keeps_one_window_tail(plan):
    config = {"model_type": "gemma2", "head_dim": 8, "sliding_window": 17}
    prompt_bytes = 64 * 64 + 16 * 64
    report = json.loads(plan(f"--json --prompt-tokens 64 --pool {10 * prompt_bytes}", **config)[1])
    assert (report["tokens"], report["tokens_resumable_at_every_block"]) == (640, 400)


def test_a_prompt_keeps_one_state(plan):
    config = {"model_type": "lfm2", "full_attn_idxs": [1]}
    prompt_bytes = 64 * 64 + 32 * 3 * 2
    options = f"--prompt-tokens 64 --pool {10 * prompt_bytes}"
    code, out, _ = plan(options, **config)
    assert code == 0
    assert ["state", "1", "-", "192", "192", "B", "state", "1"] in map(str.split, out.splitlines())
    assert "about 640 tokens" in out
    assert "one state" in out
    assert json.loads(plan("--json --pool 100", **config)[1])["tokens"] == 0


def test_the_shard_and_vllm_fit_the_gpu_together(plan):
    gpu = json.loads(plan("--json --pool 8GiB --gpu 80GiB")[1])["gpu"]
    overhead = gpu["estimated_context_bytes"] + gpu["estimated_links_bytes"]
    assert gpu["estimated_shard_bytes"] == (8 << 30) + overhead + gpu["buffer_bytes"]
    assert gpu["buffer_bytes"] == 320 << 20
    assert 0.97 < gpu["vllm_memory_fraction"] + gpu["estimated_shard_bytes"] / (80 << 30) < 1
    out = plan("--pool 8GiB --gpu 80GiB")[1]
    assert "CUDA context (estimate)" in out
    assert f"--gpu-memory-utilization {gpu['vllm_memory_fraction']}" in out


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--tp 3", "2 KV heads"),
        ("--tp 0", "--tp"),
        ("--dtype int3", "int3"),
        ("--pool lots", "--pool"),
        ("--gpu 0", "--gpu"),
        ("--pool 80GiB --gpu 80GiB", "no engine room"),
    ],
)
def test_a_mistake_is_one_line(plan, options, named):
    code, out, err = plan(options)
    assert (code != 0, out, err.count("\n")) == (True, "", 1)
    assert named in err
