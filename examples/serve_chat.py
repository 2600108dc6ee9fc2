"""Two transformers replicas on Ray Serve, with each turn sent to where its history is cached.

Start a deployment with `kvcluster up`, and then, on that Ray cluster:

    python examples/serve_chat.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys
from typing import Any

import ray
import torch
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvcluster
from kvcluster.engines.serve import KVClusterRouter, worker_name
from kvcluster.engines.transformers import attach


@serve.deployment(
    num_replicas=2,
    max_ongoing_requests=4,
    ray_actor_options={"num_cpus": 0},  # on GPUs, ask for num_gpus=1
    request_router_config=RequestRouterConfig(request_router_class=KVClusterRouter),
)
class Engine:
    def __init__(self, model_name: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        model = AutoModelForCausalLM.from_pretrained(model_name).to(self.device)
        self.model = attach(kvcluster.connect(), model, name=worker_name())

    def __call__(self, request: kvcluster.Request, max_new_tokens: int = 16) -> dict[str, Any]:
        """The router reads `request`, since it is the call's first `kvcluster.Request`."""
        prompt = torch.tensor([request.tokens], device=self.device)
        output = self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max_new_tokens,
            salt=request.salt,
        )
        return {
            "tokens": output[0].tolist(),
            "replica": worker_name(),
            "reused_tokens": self.model.last_reuse.tokens,
        }


def chat(engine: DeploymentHandle, tokenizer: Any) -> None:
    """For HTTP, put this in an ingress deployment: a router cannot read a request's body."""
    histories = {
        topic: tokenizer.encode(f"These are long notes about {topic}. " * 20)
        for topic in ("rivers", "bridges")
    }
    for turn in range(3):
        for topic, history in histories.items():
            prompt = history + tokenizer.encode(" Tell me more.", add_special_tokens=False)
            answer = engine.remote(kvcluster.Request(prompt)).result()
            histories[topic] = answer["tokens"]
            print(
                f"{topic}, turn {turn}: replica {answer['replica']} "
                f"reused {answer['reused_tokens']} of {len(prompt)} tokens"
            )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    ray.init(address="auto")
    serve.start(proxy_location="Disabled")
    handle = serve.run(Engine.bind(sys.argv[1]), name="chat", route_prefix=None)
    try:
        chat(handle, AutoTokenizer.from_pretrained(sys.argv[1]))
    finally:
        serve.delete("chat")
