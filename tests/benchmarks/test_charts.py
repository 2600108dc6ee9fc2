import json
from dataclasses import asdict

import pytest

from benchmarks import charts
from benchmarks.race import Figure
from benchmarks.report import Report
from kvcluster.errors import ConfigError


def test_a_chart_shows_a_peers_best_mode_and_says_what_is_missing(tmp_path, capsys):
    speeds = {"remote": 2.25, "mooncake_default": 1.11, "mooncake_sliced": 1.77}
    report = Report(
        {},
        {"remote_vs_mooncake_2mib": 1.271},
        {name: Figure.of([speed], "GB/s") for name, speed in speeds.items()},
        not_measured={"local_vs_lmcache": "absent"},
    )
    (tmp_path / "transfer.json").write_text(json.dumps(asdict(report)))
    charts.command(tmp_path)
    chart = (tmp_path / "transfer.svg").read_text()
    assert [text in chart for text in (">2.25<", ">1.77<", ">1.11<")] == [True, True, False]
    assert "not measured" in chart
    printed = " ".join(capsys.readouterr().out.split())
    assert "remote_vs_mooncake_2mib 1.27 transfer local_vs_lmcache not measured: absent" in printed


@pytest.mark.parametrize(("text", "cause"), [(None, "no NAME.json"), ("[]", "not a benchmark's")])
def test_bad_results_are_refused(tmp_path, text, cause):
    if text:
        (tmp_path / "lookup.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        charts.command(tmp_path)
