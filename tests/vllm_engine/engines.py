"""Real vLLM engines, each in a process of its own, which tests drive by sending functions."""

import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import psutil

from tests.builders import eventually

BLOCK = 32
SERVER = "tests.vllm_engine.serve"
ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": BLOCK,
    "max_model_len": 1024,
    "max_num_batched_tokens": 3 * BLOCK,  # so every long prompt is prefilled in chunks
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 64 << 20,
    "enable_prefix_caching": True,
    "skip_tokenizer_init": True,
}
# Importing vLLM is most of an engine's start, and this way it is done once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["vllm.entrypoints.llm", "tests.vllm_engine.cpu_workers"])


def transfer_config(role="kv_both", policy="recompute", **options):
    return {
        "kv_connector": "KVClusterConnector",
        "kv_connector_module_path": "kvcluster.engines.vllm",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": options,
    }


@dataclass(frozen=True)
class Answer:
    cached: int
    tokens: list
    logprobs: list


class EngineError(Exception):
    pass


class Engine:
    """Its core runs in the same process and only when stepped, so a test can act between steps."""

    def __init__(self, name, model, log, settings, prepare=()):
        self.name = name
        self._log = log
        self._pipe, theirs = _context.Pipe()
        settings = SETTINGS | {"model": str(model)} | settings
        self._process = _context.Process(target=_serve, args=(theirs, settings, log, prepare))
        self._process.start()
        theirs.close()
        self._is_started = False

    def wait(self):
        """Engines start side by side until they are waited for."""
        if not self._is_started:
            self._is_started = True
            self._receive()
        return self

    def call(self, function, *arguments, **options):
        self.wait()._pipe.send((function, arguments, options))
        return self._receive()

    def ask(self, prompt, **options):
        return self.call(generate, [prompt], **options)[0]

    def log(self):
        return self._log.read_text()

    def await_attachment(self, cluster):
        self.wait()
        eventually(lambda: self.name in {each["name"] for each in cluster.status()["workers"]})

    def close(self):
        if self._process.is_alive():
            for each in (*psutil.Process(self._process.pid).children(True), self._process):
                each.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _receive(self):
        try:
            failure, result = self._pipe.recv()
        except EOFError:
            failure = "the engine died"
        if failure:
            raise EngineError(f"{failure}\n{self.log()[-6000:]}")
        return result


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, _context) as pool:
        return pool.submit(function, *arguments).result()


def _serve(pipe, settings, log, prepare):
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    from tests.vllm_engine import cpu_workers

    for function in (cpu_workers.imitate_gpu, cpu_workers.speed_up, *prepare):
        function()
    llm = None
    while True:
        try:
            if llm is None:
                llm, result = LLM(**settings), None
            else:
                function, arguments, options = pipe.recv()
                result = function(llm, *arguments, **options)
            sys.stdout.flush()
            pipe.send((None, result))
        except EOFError:
            return
        except Exception:
            pipe.send((traceback.format_exc(), None))
            if llm is None:
                return


# These run in the engine's process.


def core(llm):
    return llm.llm_engine.engine_core.engine_core


def submit(llm, prompts, max_tokens=4, salt=None, lora=None, extra=None):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    greedy = SamplingParams(
        temperature=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True, detokenize=False
    )
    greedy.extra_args = extra
    prompts = [each if isinstance(each, dict) else {"prompt_token_ids": each} for each in prompts]
    prompts = [each | ({"cache_salt": salt} if salt else {}) for each in prompts]
    return llm.enqueue(prompts, greedy, lora_request=lora and LoRARequest(*lora), use_tqdm=False)


def finish(llm):
    """Answers what is queued, and goes on stepping until every save has ended."""
    outputs = llm.wait_for_completion(use_tqdm=False)
    settle(llm)
    return [
        Answer(
            output.num_cached_tokens,
            list(output.outputs[0].token_ids),
            [each.logprob for step in output.outputs[0].logprobs for each in step.values()],
        )
        for output in outputs
    ]


def settle(llm):
    def is_idle():
        llm.llm_engine.step()
        return not (core(llm).scheduler.has_requests() or core(llm).batch_queue)

    eventually(is_idle)


def generate(llm, prompts, **options):
    submit(llm, prompts, **options)
    return finish(llm)


def forget(llm):
    """Empties vLLM's own prefix cache, and leaves the connector alone."""
    assert llm.reset_prefix_cache()


def ours(connector):
    children = getattr(connector, "_connectors", [connector])
    (found,) = (each for each in children if type(each).__name__ == "KVClusterConnector")
    return found


def scheduler_half(llm):
    return ours(core(llm).scheduler.connector)._scheduler


def counters(llm):
    return scheduler_half(llm).counters.snapshot()


def used_blocks(llm):
    pool = core(llm).scheduler.kv_cache_manager.block_pool
    return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()
