import pytest

from benchmarks import peers, vllm
from benchmarks.apart import Apart
from benchmarks.race import BenchmarkError
from kvcluster.errors import ConfigError


def test_an_installed_peer_does_not_run_outside_a_namespace(monkeypatch, tmp_path):
    monkeypatch.setattr(peers, "ROOT", tmp_path)
    monkeypatch.delenv("LMCACHE_TRACK_USAGE", raising=False)
    assert "not installed" in peers.LMCACHE.why_unusable()
    (tmp_path / ".venv-lmcache/bin").mkdir(parents=True)
    (tmp_path / ".venv-lmcache/bin/python").touch()
    assert "network namespace" in peers.LMCACHE.why_unusable()


def test_the_vllm_benchmark_says_how_to_get_vllm(monkeypatch, tmp_path):
    monkeypatch.setattr(peers, "ROOT", tmp_path)
    with pytest.raises(ConfigError, match="make setup-peers"):
        vllm.run(prefix_tokens=256, rounds=1)


def test_an_object_in_another_process_answers_and_its_failure_names_the_cause(tmp_path):
    with Apart("io.StringIO", ("abc",), tmp_path / "text.log") as text:
        assert text.call("read", 2) == "ab"
        with pytest.raises(BenchmarkError, match=r"(?s)text failed.*Negative seek"):
            text.call("seek", -1)
