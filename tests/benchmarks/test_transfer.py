import json

import pytest

from benchmarks.race import BenchmarkError, Contender, Figure, race
from benchmarks.report import Report
from tests.benchmarks.commands import benchmark


@pytest.mark.parametrize(
    ("device", "names"),
    [
        ("cpu", "save_vs_memcpy local_vs_memcpy same_node_vs_memcpy remote_vs_tcp"),
        pytest.param(
            "cuda",
            "save_vs_copy local_vs_copy same_node_vs_copy pull_vs_nccl",
            marks=pytest.mark.gpu,
        ),
    ],
    ids=["cpu", "cuda"],
)
@pytest.mark.slow
def test_transfer_reports_every_ratio_with_its_figures(device, names):
    small = ("--size=4MiB", "--rounds=2", "--no-peers")
    done = benchmark("transfer", *small, "--device", device, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    both = [*names.split(), "host_tier_vs_pool", "neighbour_host_vs_pool", "long_vs_short"]
    at_both_sizes = {name + end for name in both for end in ("", "_64kib")}
    assert set(report["ratios"]) == at_both_sizes | {"resliced_vs_plain"}
    assert {"extra_memory_512_tokens", "extra_memory_5120_tokens"} <= set(report["figures"])
    ours, other = (report["figures"][name]["median"] for name in names.split()[0].split("_vs_"))
    assert report["ratios"][names.split()[0]] == pytest.approx(ours / other)
    assert report["hardware"]["cores"] >= 1
    assert {"remote_vs_mooncake_2mib", "local_vs_lmcache"} <= set(report["not_measured"])


def test_a_bad_argument_is_one_line():
    done = benchmark("transfer", "--rounds", "0")
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert "--rounds" in line


def test_contenders_take_turns_and_the_warm_up_is_not_counted():
    runs = []
    contenders = {n: Contender(lambda n=n: runs.append(n), list, lambda: True) for n in "ab"}
    assert [len(samples) for samples in race(contenders, 2).values()] == [2, 2]
    assert runs == list("ababab")


def test_a_contender_in_another_process_gives_its_own_time():
    contender = Contender(list, list, lambda: True, own_seconds=lambda: 7.0)
    assert race({"far": contender}, 2) == {"far": [7.0, 7.0]}


def test_a_wrong_result_stops_the_race():
    with pytest.raises(BenchmarkError, match="cheat gave a wrong result"):
        race({"cheat": Contender(list, list, lambda: False)}, 1)


def test_a_report_prints_as_a_table(capsys):
    Report({}, {"a_vs_b": 0.5}, {"a": Figure.of([3, 1, 8], "GB/s")}).show(as_json=False)
    words = " ".join(capsys.readouterr().out.split())
    assert "a 3.00 1.00 to 8.00 GB/s" in words
    assert "a_vs_b 0.50" in words
