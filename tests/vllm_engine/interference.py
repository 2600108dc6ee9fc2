"""Run in an engine's process, to stop its connector at an exact point."""

import threading
from concurrent.futures import wait

from kvcluster.client.pages import Copy
from tests.builders import eventually
from tests.vllm_engine.engines import core, counters, finish, ours, scheduler_half, submit

_go_on = threading.Event()


def worker_half():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return ours(get_kv_transfer_group())._worker


def look_up_only(llm, prompt):
    """Queues a request, and returns the hit that its next step will be promised."""
    submit(llm, [prompt])
    (tracked,) = scheduler_half(llm)._tracked.values()
    eventually(lambda: tracked.answer or llm.llm_engine.step())
    wait([tracked.answer])
    return tracked.answer.result().hit.tokens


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


def abort_after_a_failed_step(llm, prompt):
    before = counters(llm).get("failed_loads")
    submit(llm, [prompt])
    eventually(lambda: llm.llm_engine.step() or counters(llm).get("failed_loads") != before)
    llm.llm_engine.abort_request(list(core(llm).scheduler.requests), internal=True)
    finish(llm)


def fail_on_last_rank(llm, kind):
    llm.collective_rpc(_fail_on_last_rank, args=(kind,))


def _fail_on_last_rank(worker, kind):
    if _is_last(worker):
        fail_one_copy(None, kind)


def damage_next_load(llm, group):
    llm.collective_rpc(Damage.damage_next_load, args=(group,))


class Damage:
    """vLLM can mix it into each rank's worker."""

    def damage_next_load(self, group):
        """The last rank zeroes the last block that it loads for one of the connector's groups."""
        half, group = worker_half(), int(group)
        load, pages = half._load, half._setup.pages

        def damaging(worker, planned):
            del half._load
            has_loaded = load(worker, planned)
            for (tensor,), layer in zip(pages._layers, pages.layer_pages, strict=True):
                if layer.group == group:
                    tensor[planned.block_ids[group][-1]] = 0
            return has_loaded

        if _is_last(self):
            half._load = damaging


def _is_last(worker):
    return worker.rank == worker.parallel_config.world_size - 1


def group_kinds(llm):
    return [group.kind for group in scheduler_half(llm)._saves._groups]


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


def reload_weights(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def sleep_and_wake(llm):
    llm.sleep(level=1)
    llm.wake_up()
