import json
import sys

import pytest

from kvcluster.cli.main import main
from tests.builders import TINY_CONFIG

TURNS = [[1, 2], [8, 9], [8, 9, 10], [1, 2, 3]]  # round robin sends each back to the other worker


@pytest.fixture
def replay(tmp_path, monkeypatch, capsys):
    rows = (
        {"timestamp": 9000 * n, "input_length": 512 * len(ids) + 64, "hash_ids": ids}
        for n, ids in enumerate(TURNS)
    )
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG))
    monkeypatch.chdir(tmp_path)

    def run(options, *more):
        arguments = ["replay", "trace.jsonl", "--workers", "2", *options.split(), *more]
        monkeypatch.setattr(sys, "argv", ["kvcluster", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.mark.parametrize(("routing", "pulled"), [("kvcluster", 0), ("round-robin", 2048)])
def test_the_report(replay, routing, pulled):
    code, out, _ = replay(f"--capacity-tokens 9000 --json --routing {routing}")
    report = json.loads(out)
    assert (code, report["requests"], report["pulled_tokens"]) == (0, 4, pulled)
    assert report["hit_rate"] == report["ceiling"] == report["private_lru_hit_rate"] == 2048 / 5376
    assert (report["private_lru_round_robin_hit_rate"], report["max_load_ratio"]) == (0, 1)


def test_over_a_slow_link_nothing_is_pulled(replay):
    _, out, _ = replay("--capacity-tokens 9000 --routing round-robin --link-speed 1GB/s")
    assert ["kvcluster", "0.0%"] in map(str.split, out.splitlines())
    assert "faster than pulling" in out


@pytest.mark.parametrize(
    ("size", "tp", "tokens"), [("8 GiB", 1, 1 << 26), ("8GB", 1, 62_499_840), ("8Gi", 2, 1 << 27)]
)
def test_a_model_turns_bytes_into_tokens(replay, size, tp, tokens):
    _, out, _ = replay(f"--json --model config.json --tp {tp} --capacity", size)
    assert json.loads(out)["capacity_tokens"] == tokens


def test_the_plot_has_a_curve_for_each_cache(replay, tmp_path):
    pytest.importorskip("matplotlib")
    curve = json.loads(replay("--capacity-tokens 1024 --json --plot curve.svg")[1])["curve"]
    assert [point["capacity_tokens"] for point in curve] == [512, 1024, 2048, 4096]
    assert curve[0]["hit_rate"] < curve[-1]["hit_rate"] == 2048 / 5376
    assert "Private LRUs, round robin" in (tmp_path / "curve.svg").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "give either --capacity-tokens"),
        ("--capacity 8GB", "need --model"),
        ("--capacity 8GB --capacity-tokens 999", "give either"),
        ("--capacity lots --model config.json", "--capacity: 'lots' is not a size"),
        ("--capacity-tokens 100", "less than one block"),
        ("--capacity-tokens 999 --routing random", "--routing must be kvcluster or round-robin"),
        ("--capacity-tokens 999 --eviction fifo", "--eviction must be adaptive or lru"),
        ("--capacity-tokens 999 --prefill-speed nan", "--prefill-speed"),
        ("--capacity-tokens 999 --link-speed 100Gb/s", "not bits"),
        ("--capacity-tokens 999 --block-size 16", "trace.jsonl: line 1:"),
        ("--capacity-tokens 999 --plot absent/curve.png", "--plot"),
    ],
)
def test_a_mistake_is_one_line(replay, options, cause):
    code, out, err = replay(options)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err
