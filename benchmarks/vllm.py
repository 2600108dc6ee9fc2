"""Real vLLM servers with each connector and with none, in turn on one workload."""

import contextlib
import statistics
import sys
from collections.abc import Mapping
from typing import Annotated

import typer

from benchmarks import peers
from benchmarks.race import Contender, Figure, Rounds, race
from benchmarks.report import Report
from benchmarks.vllm_cpu_time import CpuSeconds, metered, report_cpu_time, while_idle
from benchmarks.vllm_systems import SYSTEMS, Setup, System
from benchmarks.vllm_traffic import FirstToken, NoReuse, Stream, await_quiet, prompt
from kvcluster.cli.main import Json
from kvcluster.config.sizes import format_size
from kvcluster.errors import ConfigError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKEN_BYTES = 30 * 2 * 3 * 64 * 4
_QUESTION_TOKENS = 8
_IDLE_S = 20.0
_BATCH, _OUTPUT_TOKENS = 2, 8
_NEW_PROMPT_TOKENS = peers.LMCACHE_CHUNK_TOKENS + _QUESTION_TOKENS


def run(prefix_tokens: int, rounds: int) -> Report:
    if prefix_tokens % peers.LMCACHE_CHUNK_TOKENS:
        raise ConfigError(f"--prefix-tokens must be a multiple of {peers.LMCACHE_CHUNK_TOKENS}")
    if reason := peers.VLLM.why_unusable():
        raise ConfigError(reason)
    max_tokens = prefix_tokens + peers.LMCACHE_CHUNK_TOKENS
    engine_bytes, store_bytes = (n * max_tokens * _TOKEN_BYTES for n in (2, 4))
    report = Report(
        {
            "model": MODEL,
            "prefix_tokens": prefix_tokens,
            "engine_cache": format_size(engine_bytes),
            "store": format_size(store_bytes),
            "rounds": rounds,
        }
    )
    with contextlib.ExitStack() as stack:
        logs = stack.enter_context(peers.log_folder())
        setup = Setup(MODEL, max_tokens, engine_bytes, store_bytes, logs)
        systems = {}
        for name, (environment, start) in SYSTEMS.items():
            if reason := environment.why_unusable():
                report.not_measured[f"hit_vs_{name}"] = reason
            else:
                print(f"starting vLLM with {name}", file=sys.stderr)
                systems[name] = stack.enter_context(start(setup))
        for system in systems.values():
            system.server.wait()
        _measure_hits(report, systems, prefix_tokens, rounds)
        _measure_no_reuse(report, systems, rounds)
    return report


def _measure_hits(
    report: Report, systems: Mapping[str, System], prefix_tokens: int, rounds: int
) -> None:
    print("timing hits", file=sys.stderr)
    tokens = prompt(prefix_tokens + _QUESTION_TOKENS, "hit")
    colds = {name: Stream(each.server, tokens, 2).finish() for name, each in systems.items()}
    plain, expected = systems["none"].server, colds["none"]
    contenders = {}
    for name, system in systems.items():
        label, source = f"hit_{name}", "external_kv_transfer"
        if name == "none":
            label, source = "hit_own_cache", "local_cache_hit"
        hit = FirstToken(system.server, tokens, expected, prefix_tokens, source)
        contenders[label] = _undisturbed(hit.contender(), system, systems)
    seconds = race(contenders, rounds)
    # It takes many times as long as the others, so it gets fewer rounds.
    recompute = FirstToken(plain, tokens, expected, 0, "local_compute")
    seconds |= race({"hit_none": recompute.contender()}, min(rounds, 2))
    for name, samples in seconds.items():
        report.figures[name] = Figure.of([1e3 * each for each in samples], "ms")
    ours = report.figures["hit_kvcluster"].median
    for name in seconds:
        if name != "hit_kvcluster":
            report.ratios[name.replace("hit", "hit_vs", 1)] = report.figures[name].median / ours


def _measure_no_reuse(report: Report, systems: Mapping[str, System], rounds: int) -> None:
    print("timing traffic with no reuse", file=sys.stderr)
    traffic = NoReuse(_BATCH, _NEW_PROMPT_TOKENS, _OUTPUT_TOKENS)
    cpu_times: dict[str, list[CpuSeconds]] = {name: [] for name in systems}
    contenders = {
        name: _undisturbed(
            metered(traffic.contender(system.server), system, cpu_times[name]), system, systems
        )
        for name, system in systems.items()
    }
    seconds = race(contenders, rounds)
    await_quiet()
    timed = {name: runs[-rounds:] for name, runs in cpu_times.items()}
    report_cpu_time(report, timed, while_idle(systems, _IDLE_S), _BATCH)
    for name, samples in seconds.items():
        report.figures[f"no_reuse_{name}"] = Figure.of([1e3 * each for each in samples], "ms")
        # Within each round, since the machine drifts by more than the difference.
        relative = [ours / plain for ours, plain in zip(samples, seconds["none"], strict=True)]
        if name != "none":
            report.figures[f"slow_down_{name}"] = Figure.of([100 * (r - 1) for r in relative], "%")
        if name == "kvcluster":
            report.ratios["no_reuse_vs_none"] = 1 / statistics.median(relative)


def _undisturbed(contender: Contender, own: System, systems: Mapping[str, System]) -> Contender:
    """A system pays for its own background work, and for no other's."""
    others = [system for system in systems.values() if system is not own]

    def prepare() -> None:
        await_quiet()
        for system in others:
            system.pause_polling()
        contender.prepare()

    def is_correct() -> bool:
        result = contender.is_correct()
        for system in others:
            system.resume_polling()
        return result

    return Contender(contender.run, prepare, is_correct)


def command(
    prefix_tokens: Annotated[
        int, typer.Option(min=256, max=7936, help="Cached tokens in a hit.")
    ] = 1024,
    rounds: Rounds = 15,
    as_json: Json = False,
) -> None:
    """Time to first token on a hit, and CPU time without reuse, beside LMCache and Mooncake."""
    peers.go_offline(peers.VLLM)
    run(prefix_tokens, rounds).show(as_json)
