import json
import os
import sys
from pathlib import Path

import pytest

from kvcluster.deploy.local import LocalCluster
from tests.deploy.commands import output_of

DRIVER = """
import json, os, sys, ray, torch

@ray.remote(num_cpus=0)
class Painter:
    def __init__(self):
        from benchmarks.step_cache_flux import build_flux
        from kvcluster.engines.diffusers import enable_step_cache
        self.flux = build_flux(double_blocks=1, single_blocks=2, heads=2)
        self.cache = enable_step_cache(self.flux, threshold=0.12, coefficients=(1, 0))

    def begin(self, num_steps):
        from benchmarks.step_cache_flux import Denoising
        job = Denoising(0, 4, 10)
        with self.cache.request(10) as request:
            for _ in range(num_steps):
                job.advance(self.flux, scale=3)
            return job, request.export()

    def finish(self, begun, keeps_state=True):
        job, state = begun
        with self.cache.resume(state) if keeps_state else self.cache.request(5) as request:
            return job.finish(self.flux, scale=3).tolist(), request.stats(), os.getpid()

    def stay(self):
        from benchmarks.step_cache_flux import Denoising
        with self.cache.request(10) as request:
            latents = Denoising(0, 4, 10).finish(self.flux, scale=3)
        return latents.tolist(), request.stats(), os.getpid()

ray.init(log_to_driver=False)
a, b = Painter.remote(), Painter.remote()
half = a.begin.remote(5)
print(json.dumps(ray.get([a.stay.remote(), b.finish.remote(half), b.finish.remote(half, False)])))
"""


@pytest.mark.slow
def test_a_request_moved_to_another_actor_halfway_equals_one_that_stayed(monkeypatch):
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    ray_cluster = LocalCluster(1, None, None, dashboard=False)
    try:
        printed = output_of(sys.executable, "-c", DRIVER, env=ray_cluster.ray_variables)
    finally:
        ray_cluster.close()
    stayed, moved, without_state = json.loads(printed.splitlines()[-1])
    assert moved[:2] == stayed[:2]
    assert moved[2] != stayed[2]
    assert without_state[0] != stayed[0]
