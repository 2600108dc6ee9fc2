"""Which of a request's two states each prediction uses."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch.distributed import HashStore, ProcessGroupGloo

from benchmarks.step_cache_flux import Denoising, build_flux
from kvcluster.engines.diffusers import enable_step_cache, guide, stamp

P, N = "positive", "negative"
STEPS = 8


class Watched:
    """A Flux with an open request. Calling it notes whose stored input the call replaced."""

    def __init__(self, **options):
        self.flux = build_flux(double_blocks=1, single_blocks=1, heads=2)
        self.request = enable_step_cache(self.flux, threshold=1e9).request(STEPS, **options)
        self.job = Denoising(0, 3, STEPS)
        self.used = []

    def __call__(self, **inputs):
        before = self.request.export()
        output = self.flux(**inputs)
        self.used += [
            name.removesuffix(".modulated")
            for name, now in self.request.export().items()
            if name.endswith(".modulated") and not (name in before and now.equal(before[name]))
        ]
        return output

    def predict(self, **hint):
        """With other latents each time, and no stamp of its own."""
        self.job.latents = self.job.latents + 0.1 * torch.randn_like(self.job.latents)
        return self(**self.job.inputs()[0], **hint)


@pytest.fixture
def watched():
    each = Watched()
    with each.request:
        yield each


def test_guided_unguided_guided(watched):
    for scale in (3, 1, 3):
        watched.job.advance(watched, scale=scale)
    assert watched.used == [P, N, P, P, N]


def test_unstamped_callers_go_by_the_parity_of_guided_calls():
    watched = Watched(guided=True)
    for num_calls in (2, 1, 2):
        with watched.request.step(guided=num_calls == 2):
            for _ in range(num_calls):
                watched.predict()
    assert watched.used == [P, N, P, P, N]


def test_the_helpers_unguided_step_does_not_shift_the_parity():
    watched = Watched(guided=True)
    with watched.request:
        watched.job.advance(watched)
        watched.predict(branch=P)
        watched.predict()
    assert watched.used == [P, P, N]


@pytest.mark.parametrize(
    ("options", "branch"),
    [({}, P), ({"rank": 1}, P), ({"guided": True, "rank": 0}, P), ({"guided": True, "rank": 1}, N)],
)
def test_unstamped_callers_without_guidance_or_with_a_rank(options, branch):
    watched = Watched(**options)
    with watched.request:
        watched.predict()
        watched.predict()
    assert watched.used == [branch, branch]


def test_the_last_step_runs_for_a_branch_that_sat_out_others(watched):
    for step in range(STEPS):
        watched.job.advance(watched, scale=3 if step in (0, 1, STEPS - 1) else 1)
    assert watched.request.stats() == {
        "computed.positive": 2,
        "computed.negative": 2,
        "skipped.positive": STEPS - 2,
        "skipped.negative": 1,
    }


def test_a_hint_comes_before_a_stamp_and_a_stamp_before_inference(watched):
    with stamp(N):
        watched.predict(branch=P)
        watched.predict()
    with watched.flux.cache_context("uncond"):
        watched.predict(branch=P)
        watched.predict()
        with stamp(P):
            watched.predict()
    assert watched.used == [P, N, P, N, P]


@pytest.mark.parametrize("value", ["neutral", "", 1, [P]])
def test_an_invalid_hint_or_stamp_is_refused(watched, value):
    with pytest.raises(ValueError, match="hint must be 'positive' or 'negative'"):
        watched.predict(branch=value)
    with pytest.raises(ValueError, match="stamp must be 'positive' or 'negative'"):
        stamp(value)
    assert watched.request.stats() == {}


def test_an_unknown_diffusers_context_is_an_invalid_stamp(watched):
    with watched.flux.cache_context("other"), pytest.raises(ValueError, match=r"stamp .* 'other'"):
        watched.predict()


@pytest.mark.parametrize(("outer", "scale", "expected"), [(None, 3, P), (N, 1, N)])
def test_the_stamp_is_restored_after_an_exception(watched, outer, scale, expected):
    def predict(fails):
        if fails:
            raise RuntimeError("out of memory")
        return torch.zeros(1)

    with stamp(outer) if outer else contextlib.nullcontext():
        with pytest.raises(RuntimeError, match="out of memory"):
            guide(predict, {"fails": scale == 1}, {"fails": True}, scale=scale)
        watched.predict()
    assert watched.used == [expected]


@pytest.mark.parametrize("negative", [None, {}])
def test_guidance_without_negative_inputs_names_the_branch(watched, negative):
    with pytest.raises(ValueError, match="inputs for the negative branch"):
        guide(watched, watched.job.inputs()[0], negative, scale=3)
    assert watched.used == []


def test_the_branches_are_combined():
    positive, negative = ({"input": torch.tensor([each])} for each in (5.0, 1.0))
    assert guide(torch.clone, positive, negative, scale=3).tolist() == [13.0]
    assert guide(torch.clone, positive).tolist() == [5.0]


def test_each_parallel_rank_stamps_its_own_branch(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, ranks, sequential = HashStore(), [Watched(), Watched()], Watched()

    def run(watched, group=None):
        with watched.request:
            for scale in (3, 1, 3):
                watched.job.advance(watched, scale=scale, group=group)
            with pytest.raises(ValueError, match="negative branch"):
                guide(watched, watched.job.inputs()[0], scale=3, group=group)
        return watched.job.latents

    def run_rank(rank):
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=60)
        return run(ranks[rank], ProcessGroupGloo(store, rank, 2, options))

    as_here = {"initializer": torch.set_num_threads, "initargs": [torch.get_num_threads()]}
    with ThreadPoolExecutor(2, **as_here) as pool:  # or sums would round differently
        first, second = pool.map(run_rank, range(2))
    assert [each.used for each in ranks] == [[P, P, P], [N, P, N]]
    expected = run(sequential)
    assert torch.equal(first, expected)
    assert torch.equal(second, expected)
