"""vLLM's OpenAI server as a module to run, scheduling as on a GPU and starting sooner."""

import runpy

from benchmarks.vllm_server import API_SERVER
from tests.vllm_engine import cpu_workers

if __name__ == "__main__":
    cpu_workers.imitate_gpu()
    cpu_workers.speed_up()
    runpy.run_module(API_SERVER, run_name="__main__")
