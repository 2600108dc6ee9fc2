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
    pooled = {report[f"pooled_{policy}_hit_rate"] for policy in ("lru", "arc", "s3_fifo")}
    assert pooled == {report["ceiling"]}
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
    for line in ("One pooled ARC", "One pooled S3-FIFO", "Private LRUs, round robin"):
        assert line in (tmp_path / "curve.svg").read_text()


def test_only_a_run_with_lower_tiers_has_their_fields(replay):
    plain = json.loads(replay("--capacity-tokens 512 --json")[1])
    tiered = json.loads(replay("--capacity-tokens 512 --disk-tokens 9000 --json")[1])
    added = {"host_tokens", "disk_tokens", "hit_rate_by_tier", "disk_written_tokens"}
    assert tiered.keys() ^ plain.keys() == added


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_lower_tier_serves_what_the_pool_has_lost(replay, tier):
    options = f"--workers 1 --capacity-tokens 1536 --{tier}-tokens 9000"
    report = json.loads(replay(f"{options} --json")[1])
    by_tier = {"pool": 1024 / 5376, "host": 0, "disk": 0, tier: 1024 / 5376}
    assert (report["hit_rate"], report["hit_rate_by_tier"]) == (report["ceiling"], by_tier)
    assert report["disk_written_tokens"] == (6 * 512 if tier == "disk" else 0)
    assert report["pulled_tokens"] == 0
    assert ["from", tier, "19.0%"] in map(str.split, replay(options)[1].splitlines())


def test_a_slow_disk_is_written_but_not_read(replay):
    _, out, _ = replay("--workers 1 --capacity-tokens 1536 --disk-tokens 9000 --disk-speed 1GB/s")
    assert ["from", "disk", "0.0%"] in map(str.split, out.splitlines())
    assert "A shard writes 384 MiB" in out
    assert "faster than reading it from any disk" in out


def test_a_model_turns_the_lower_tiers_into_tokens(replay):
    sizes = "--capacity 1MiB --host-size 2MiB --disk-size 5MiB"
    report = json.loads(replay(f"--json --model config.json {sizes}")[1])
    assert (report["host_tokens"], report["disk_tokens"]) == ((2 << 20) // 128, (4 << 20) // 128)


def test_the_plot_shows_what_each_tier_adds(replay, tmp_path):
    pytest.importorskip("matplotlib")
    sizes = "--workers 1 --capacity-tokens 1536 --host-tokens 512 --disk-tokens 9000"
    report = json.loads(replay(f"{sizes} --json --plot curve.svg")[1])
    assert [point["disk_tokens"] for point in report["curve"]] == [2250, 4500, 9000, 18000, 36000]
    assert report["pool_only_hit_rate"] <= report["pool_and_host_hit_rate"] < report["hit_rate"]
    for line in ("Pool alone", "Pool and host", "Pool, host and disk"):
        assert line in (tmp_path / "curve.svg").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "give either --capacity-tokens"),
        ("--capacity 8GB", "need --model"),
        ("--capacity 8GB --capacity-tokens 999", "give either"),
        ("--capacity lots --model config.json", "--capacity: 'lots' is not a size"),
        ("--capacity-tokens 100", "less than one block"),
        ("--capacity-tokens 999 --host-tokens 100", "the host tier is less than one block"),
        ("--capacity-tokens 999 --disk-tokens 100", "the disk is less than one block"),
        ("--capacity-tokens 999 --host-size 8GB", "--host-size needs --model"),
        ("--capacity-tokens 999 --disk-size 8GB --disk-tokens 999", "not both"),
        ("--capacity-tokens 999 --disk-size 1MiB --model config.json", "2 MiB or more"),
        ("--capacity-tokens 999 --disk-speed 1GB", "--disk-speed needs a disk"),
        ("--capacity-tokens 999 --disk-tokens 999 --disk-speed 6Gb/s", "not bits"),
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
