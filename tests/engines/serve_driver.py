"""Drives the example's replicas on a real Ray Serve, and prints what happened as JSON."""

import asyncio
import json
import os
import runpy
import sys
import time
from pathlib import Path

import ray
from ray import serve
from transformers import ByT5Tokenizer

import kvcluster

example_path, model_folder, gate = sys.argv[1:]
ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False)
example = runpy.run_path(example_path)
Engine = example["Engine"]


class Gated(Engine.func_or_class):
    def __init__(self, model_name):
        # Equal replicas that are timed unequally. A busy test machine could make any gap.
        speed = 1000 * (1 + 0.9 * serve.get_replica_context().rank.rank)
        report = kvcluster.Worker.report_prefill
        kvcluster.Worker.report_prefill = lambda worker, n, _: report(worker, n, n / speed)
        super().__init__(model_name)

    async def __call__(self, request, max_new_tokens=2, waits=False):
        while waits and not Path(gate).exists():
            Path(f"{gate}.reached").touch()
            await asyncio.sleep(0.05)
        request = request if isinstance(request, kvcluster.Request) else kvcluster.Request(request)
        return super().__call__(request, max_new_tokens)


options = {
    "num_replicas": Engine.num_replicas,
    "max_ongoing_requests": 3,
    "ray_actor_options": Engine.ray_actor_options,
    "request_router_config": Engine._deployment_config.request_router_config,
}
serve.start(proxy_location="Disabled")
engine = serve.run(serve.deployment(**options)(Gated).bind(model_folder), route_prefix=None)


def send(tokens, **arguments):
    time.sleep(0.3)  # a caller can hear of an answer before the router does
    return engine.remote(kvcluster.Request(tokens), **arguments)


seen = {"turns": []}
histories = [[10 + number] * 400 for number in range(4)]
for order in ([0, 1, 2, 3], [3, 2, 0, 1], [1, 1, 3, 0, 2]):
    for number in order:
        answer = send([*histories[number], 5, 6, 7]).result()
        histories[number] = answer.pop("tokens")
        seen["turns"].append(answer | {"chat": number})

# A long prefill that only the holder has a start on, and which then stays in its queue.
stuck = send([*histories[0], *[9] * 1200], waits=True)
while not Path(f"{gate}.reached").exists():
    time.sleep(0.05)
seen["overloaded"] = send([*histories[0], 8]).result() | {"tokens": None}
Path(gate).touch()
seen["stuck"] = stuck.result() | {"tokens": None}
seen["unkeyed"] = engine.remote([3, 4, 5]).result()
example["chat"](engine, ByT5Tokenizer())
print(json.dumps(seen))
