"""Run in an engine's process, to stop its connector at an exact point."""

import threading
from concurrent.futures import wait

from kvcluster.client.pages import Copy
from tests.builders import eventually
from tests.vllm_engine.engines import core, finish, submit

_go_on = threading.Event()


def worker_half():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return get_kv_transfer_group()._worker


def look_up_only(llm, prompt):
    """Queues a request, and returns the hit that its next step will be promised."""
    submit(llm, [prompt])
    (tracked,) = core(llm).scheduler.connector._scheduler._tracked.values()
    wait([tracked.answer])
    return tracked.answer.result().tokens


def abort_while_loading(llm, prompt):
    """The load stays stuck before its copy until `resume`."""
    _go_on.clear()
    half = worker_half()
    load = half._load
    half._load = lambda *arguments: _go_on.wait() and load(*arguments)
    submit(llm, [prompt])
    eventually(lambda: llm.llm_engine.step() or half._loading)
    del half._load
    llm.llm_engine.abort_request(list(core(llm).scheduler.requests), internal=True)
    llm.llm_engine.step()


def abort_after_one_step(llm, prompt):
    look_up_only(llm, prompt)
    llm.llm_engine.step()
    llm.llm_engine.abort_request(list(core(llm).scheduler.requests), internal=True)
    finish(llm)


def prefix_bytes(llm, prompt, num_tokens):
    """Answers the prompt, and gives what its first blocks held. For a model with one group."""
    submit(llm, [prompt])
    scheduler, half = core(llm).scheduler, worker_half()
    (request,) = scheduler.requests.values()
    eventually(lambda: llm.llm_engine.step() or request.num_output_tokens)
    (ids,) = scheduler.kv_cache_manager.get_block_ids(request.request_id)
    ids = ids[: num_tokens // half._block_size]
    held = [pages[ids].numpy().tobytes() for (pages,) in half._pages._layers]
    return held, finish(llm)[0].cached


def fail_on_second_rank(llm):
    llm.collective_rpc("fail_on_second_rank")


class RankFaults:
    """vLLM mixes it into each rank's worker."""

    def fail_on_second_rank(self):
        if self.rank == 1:
            fail_one_copy(None, "full")


def resume(llm):
    _go_on.set()
    return finish(llm)


def preempt_with_saves_queued(llm, prompts, max_tokens):
    """No save starts until a request has been preempted, and others have run in its place."""
    _go_on.clear()
    worker_half()._saver.submit(_go_on.wait)
    submit(llm, prompts, max_tokens)
    scheduler = core(llm).scheduler
    for _ in range(40):
        llm.llm_engine.step()
    victim = scheduler.running.pop()
    scheduler._preempt_request(victim, 0.0)
    for _ in range(40):
        llm.llm_engine.step()
    assert victim.num_preemptions
    assert scheduler.connector.has_pending_block_frees()
    return resume(llm)


def fail_one_copy(llm, kind, after=0):
    """Of a load, for pages of this kind."""
    run, left = Copy.run, [after]

    def failing(self, *arguments, to_pool):
        if not to_pool and self.part.kind == kind:
            left[0] -= 1
            if left[0] < 0:
                Copy.run = run
                raise OSError("the copy failed")
        run(self, *arguments, to_pool=to_pool)

    Copy.run = failing


def reset(llm):
    assert llm.reset_prefix_cache(reset_connector=True)
    finish(llm)
