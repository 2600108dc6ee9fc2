import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from diffusers import (
    FirstBlockCacheConfig,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    SD3Transformer2DModel,
)

from benchmarks.step_cache_flux import CHANNELS, Denoising, build_flux
from kvcluster.engines.diffusers import Extractor, enable_step_cache
from kvcluster.errors import ConfigError, MismatchError, ModelError

STEPS = 10
# The estimate is the input's own change, and some steps but not all stay under the threshold.
SOME = {"coefficients": (1, 0), "threshold": 0.12}


def tiny_flux():
    return build_flux(double_blocks=1, single_blocks=2, heads=2)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def flux():
    return tiny_flux()


def generate(flux, cache, seed=0, side=4):
    with cache.request(STEPS) as request:
        return Denoising(seed, side, STEPS).finish(flux, scale=3), request.stats()


def record_runs(module):
    """Returns a list that gains the output each time the module runs."""
    outputs = []
    module.register_forward_hook(lambda _, __, output: outputs.append(output))
    return outputs


def record_inputs(module):
    inputs, forward = [], module.forward
    module.forward = lambda first, *rest: (inputs.append(first), forward(first, *rest))[1]
    return inputs


def test_threshold_zero_equals_no_cache(flux):
    plain = Denoising(0, 4, STEPS).finish(flux, scale=3)
    latents, stats = generate(flux, enable_step_cache(flux, threshold=0))
    assert torch.equal(latents, plain)
    assert stats == {"computed.positive": STEPS, "computed.negative": STEPS}


def test_a_skipped_step_runs_no_block_and_the_first_and_last_always_run(flux):
    runs = [
        record_runs(b.attn) for b in (*flux.transformer_blocks, *flux.single_transformer_blocks)
    ]
    cache, job, seen = enable_step_cache(flux, threshold=float("inf")), Denoising(0, 4, STEPS), []
    with cache.request(STEPS):
        for _ in range(STEPS):
            job.advance(flux)
            seen.append({len(each) for each in runs})
    assert seen == [{1}] * (STEPS - 1) + [{2}]
    assert cache.stats() == {"computed": 2, "skipped": STEPS - 2}


@pytest.mark.parametrize("controlnet", [False, True])
def test_steps_follow_the_formula(flux, controlnet):
    """The reference works from what an unhooked twin computes for the same inputs."""
    twin, coefficients, threshold = tiny_flux(), (-2.0, -1.0, 0.01), 0.15
    embedded, modulated = (
        record_runs(twin.x_embedder),
        record_runs(twin.transformer_blocks[0].norm1),
    )
    final, ours = record_inputs(twin.norm_out), record_inputs(flux.norm_out)
    cache = enable_step_cache(flux, threshold=threshold, coefficients=coefficients)
    extra = {"controlnet_block_samples": [torch.randn(1, 16, 32)]} if controlnet else {}
    job, total, residual = Denoising(0, 4, STEPS), 0.0, None
    with cache.request(STEPS):
        for step in range(STEPS):
            flux(**job.inputs()[0], **extra)
            job.advance(lambda **inputs: twin(**inputs, **extra))
            if step:
                before, now = modulated[-2][0], modulated[-1][0]
                change = float((now - before).abs().mean() / before.abs().mean())
                total += abs(np.polyval(coefficients, change))
            if step in (0, STEPS - 1) or total >= threshold:
                total, residual = 0.0, final[-1] - embedded[-1]
            torch.testing.assert_close(ours[-1], embedded[-1] + residual)
    assert 0 < cache.stats()["skipped"] < STEPS - 2


def test_interleaved_requests_of_different_sizes_each_equal_their_run_alone(flux):
    cache, shapes = enable_step_cache(flux, **SOME), [(0, 4), (1, 6), (2, 4)]
    alone = [generate(flux, cache, *each) for each in shapes]
    jobs = [(Denoising(*each, STEPS), cache.request(STEPS)) for each in shapes]
    for _ in range(STEPS):
        for job, request in jobs:
            with request.step():
                job.advance(flux, scale=3)
    for (job, request), (latents, stats) in zip(jobs, alone, strict=True):
        assert torch.equal(job.latents, latents)
        assert request.stats() == stats
        assert 0 < stats["skipped.negative"] < STEPS - 2


def test_threads_run_their_own_requests(flux):
    cache = enable_step_cache(flux, **SOME)
    alone = [generate(flux, cache, seed)[0] for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda seed: generate(flux, cache, seed)[0], range(3)))
    assert torch.equal(torch.stack(together), torch.stack(alone))


def test_a_change_of_size_within_a_request_runs_the_blocks(flux):
    with enable_step_cache(flux, threshold=1e9).request(STEPS) as request:
        for side in (4, 5):
            Denoising(0, side, STEPS).advance(flux)
    assert request.stats() == {"computed.positive": 2}


@pytest.mark.parametrize("ending", ["finish", "close", "exception"])
def test_state_is_freed(flux, ending):
    held = []
    flux.transformer_blocks[0].norm1.register_forward_hook(
        lambda _, __, output: held.append(weakref.ref(output[0].untyped_storage()))
    )
    request, job = enable_step_cache(flux).request(2), Denoising(0, 4, 2)
    with request.step():
        job.advance(flux, scale=3)
    assert any(each() is not None for each in held)
    if ending == "finish":
        with request.step():
            job.advance(flux, scale=3)
    elif ending == "close":
        request.close()
    else:
        with pytest.raises(KeyboardInterrupt), request.step():
            raise KeyboardInterrupt
    gc.collect()
    assert all(each() is None for each in held)


@pytest.mark.parametrize("stop", [0, 3, 5])
def test_a_request_resumed_on_another_model_equals_one_that_stayed(flux, stop):
    cache, other, job = enable_step_cache(flux, **SOME), tiny_flux(), Denoising(0, 4, STEPS)
    stayed, stats = generate(flux, cache)
    with cache.request(STEPS) as request:
        for _ in range(stop):
            job.advance(flux, scale=3)
        state = request.export()
    assert {type(each) for each in state.values()} == {torch.Tensor}
    with enable_step_cache(other, **SOME).resume(state) as request:
        assert torch.equal(job.finish(other, scale=3), stayed)
    assert request.stats() == stats


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": torch.tensor(2)}, "format is 2"),
        ({"positive.residual": None}, "no tensor positive.residual"),
        ({"step": torch.zeros(2)}, "step is not one number"),
        ({"step": torch.tensor(torch.nan)}, "step is not a whole number"),
        ({"latents": torch.zeros(1)}, "unknown entry latents"),
    ],
)
def test_a_damaged_export_is_refused(flux, change, message):
    cache = enable_step_cache(flux)
    with cache.request(STEPS) as request:
        Denoising(0, 4, STEPS).advance(flux)
        with pytest.raises(MismatchError, match=message):
            cache.resume(request.export() | change)


def test_calibration_fits_the_residuals_change_and_skips_nothing(flux):
    twin, pairs = tiny_flux(), []
    embedded, modulated = (
        record_runs(twin.x_embedder),
        record_runs(twin.transformer_blocks[0].norm1),
    )
    final = record_inputs(twin.norm_out)
    Denoising(0, 4, STEPS).finish(twin, scale=3)
    for series in (
        [m[0] for m in modulated],
        [f - e for f, e in zip(final, embedded, strict=True)],
    ):
        steps = zip(series, series[2:], strict=False)  # the branches alternate
        pairs.append([float((new - old).abs().mean() / old.abs().mean()) for old, new in steps])
    cache = enable_step_cache(flux, threshold=1e9)
    fitted = cache.calibrate(lambda: generate(flux, cache), degree=2)
    assert fitted == pytest.approx(np.polyfit(*pairs, 2).tolist())
    assert cache.stats() == {"computed": 2 * STEPS}

    cache.threshold = 0.1
    ours = generate(flux, cache)
    cache.disable()
    explicit = enable_step_cache(flux, threshold=0.1, coefficients=fitted)
    assert torch.equal(ours[0], generate(flux, explicit)[0])
    with pytest.raises(ConfigError, match="needs 5 different step changes"):
        explicit.calibrate(lambda: None)


@pytest.fixture
def pipeline(flux):
    absent = ("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    built = FluxPipeline(scheduler=scheduler, transformer=flux, **dict.fromkeys(absent))
    built.set_progress_bar_config(disable=True)
    return built


def call(pipeline, seed=0, **options):
    job = Denoising(seed, 4, STEPS)
    positive, negative = job.prompts
    return pipeline(
        prompt_embeds=positive["encoder_hidden_states"],
        pooled_prompt_embeds=positive["pooled_projections"],
        negative_prompt_embeds=negative["encoder_hidden_states"],
        negative_pooled_prompt_embeds=negative["pooled_projections"],
        true_cfg_scale=3.0,
        latents=job.latents,
        height=64,
        width=64,
        output_type="latent",
        **{"num_inference_steps": STEPS} | options,
    ).images


def test_a_pipelines_cond_and_uncond_contexts_are_stamps(pipeline, flux):
    plain = call(pipeline)
    cache = enable_step_cache(pipeline, threshold=0, coefficients=(1, 0))
    assert torch.equal(call(pipeline), plain)

    cache.threshold = SOME["threshold"]
    with cache.request(STEPS) as request:
        within_request = call(pipeline)
    with cache.request(STEPS) as reference:
        by_helper = Denoising(0, 4, STEPS)
        by_helper._sigmas = pipeline.scheduler.sigmas.tolist()
        by_helper.finish(flux, scale=3)
    assert request.stats() == reference.stats()
    assert request.stats()["skipped.negative"] > 0
    torch.testing.assert_close(within_request, by_helper.latents, atol=1e-4, rtol=0)
    assert torch.equal(call(pipeline), within_request)
    assert not torch.allclose(within_request, plain, atol=1e-3)

    cache.disable()
    assert torch.equal(call(pipeline), plain)


def abort_after(pipeline, last_step):
    def abort(_, step, *__):
        if step == last_step:
            raise TimeoutError
        return {}

    with pytest.raises(TimeoutError):
        call(pipeline, seed=1, callback_on_step_end=abort)


@pytest.mark.parametrize("sigmas", [None, [0.3, 0.2, 0.1]], ids=["from noise", "from lower"])
@pytest.mark.parametrize("last_step", [0, 4])
def test_an_aborted_pipeline_call_leaves_nothing_to_the_next(pipeline, last_step, sigmas):
    enable_step_cache(pipeline, threshold=1e9)
    expected = call(pipeline, sigmas=sigmas)
    abort_after(pipeline, last_step)
    assert torch.equal(call(pipeline, sigmas=sigmas), expected)


def test_a_pipelines_last_step_runs_when_two_timesteps_are_equal(pipeline):
    """As neighbours are in bfloat16, on a long schedule."""
    cache, computed = enable_step_cache(pipeline, threshold=1e9), []

    def note(*_):
        computed.append(cache.stats()["computed"])
        return {}

    call(pipeline, sigmas=[1.0, 0.8, 0.6, 0.6, 0.4, 0.2], callback_on_step_end=note)
    assert computed == [2, 2, 2, 2, 2, 4]


@pytest.mark.parametrize("aborted", [False, True])
def test_another_pipeline_on_the_same_transformer_runs_in_full(pipeline, aborted):
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    other = FluxPipeline(**pipeline.components | {"scheduler": scheduler})
    plain = call(other, num_inference_steps=4)
    cache = enable_step_cache(pipeline, threshold=1e9)
    if aborted:
        abort_after(pipeline, 0)
    else:
        call(pipeline)
    assert torch.equal(call(other, num_inference_steps=4), plain)
    assert cache.stats()["untracked"] == 8


def test_calls_outside_a_request_run_in_full_with_one_warning(flux, caplog):
    plain = Denoising(0, 4, STEPS).finish(flux)
    cache = enable_step_cache(flux, threshold=1e9)
    assert torch.equal(Denoising(0, 4, STEPS).finish(flux), plain)
    assert cache.stats() == {"untracked": STEPS}
    assert caplog.text.count("outside a request") == 1


def test_another_family_needs_only_an_extractor():
    sizes = {"sample_size": 8, "in_channels": CHANNELS, "num_layers": 2, "attention_head_dim": 8}
    widths = ("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim")
    sd3 = SD3Transformer2DModel(**sizes, num_attention_heads=4, **dict.fromkeys(widths, 32)).eval()
    inputs = Denoising(0, 4, STEPS).prompts[0] | {"timestep": torch.tensor([500.0])}
    inputs["hidden_states"] = torch.randn(1, CHANNELS, 8, 8)
    plain = sd3(**inputs).sample
    with pytest.raises(ModelError, match="SD3Transformer2DModel; pass extractor="):
        enable_step_cache(sd3)

    extractor = Extractor(
        blocks=("transformer_blocks",),
        head="norm_out",
        modulate=lambda block, args: block.norm1(args["hidden_states"], emb=args["temb"])[0],
        returns=("encoder_hidden_states", "hidden_states"),
    )
    with enable_step_cache(sd3, extractor=extractor).request(3) as request:
        for _ in range(3):
            torch.testing.assert_close(sd3(**inputs).sample, plain)
    assert request.stats() == {"computed.positive": 2, "skipped.positive": 1}


def test_mistakes_name_the_argument(flux):
    for name, value in [
        *(("threshold", each) for each in (-1, float("nan"), "0.25")),
        *(("coefficients", each) for each in ([], [float("inf")], "abc", 3)),
    ]:
        with pytest.raises(ConfigError, match=name):
            enable_step_cache(flux, **{name: value})
    with pytest.raises(ModelError, match="not str"):
        enable_step_cache("flux")
    with pytest.raises(ModelError, match="layers"):
        enable_step_cache(flux, extractor=Extractor(blocks=("layers",), head="x", modulate=print))
    cache = enable_step_cache(flux)
    with pytest.raises(ModelError, match="already"):
        enable_step_cache(flux)
    with pytest.raises(ConfigError, match="num_steps"):
        cache.request(0)
    with pytest.raises(ConfigError, match="rank"):
        cache.request(1, rank=2)
    with cache.request(1) as request:
        pass
    with pytest.raises(ConfigError, match="closed"):
        request.export()
    flux.enable_cache(FirstBlockCacheConfig())
    with pytest.raises(ModelError, match="disable_cache"):
        Denoising(0, 4, STEPS).advance(flux)
