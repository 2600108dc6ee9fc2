"""Two vLLM replicas on Ray Serve LLM, with each turn sent to where its history is cached.

Install `ray[llm]`, start a deployment with `kvcluster up configs/vllm.yaml`, and then, on that Ray
cluster:

    python examples/serve_llm.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio
import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.llm import LLMConfig, build_openai_app
from ray.serve.llm.deployment import LLMServer
from ray.serve.request_router import PendingRequest

import kvcluster
from kvcluster.engines.serve import KVClusterRouter, worker_name

CONNECTOR = {
    "kv_connector": "KVClusterConnector",
    "kv_connector_module_path": "kvcluster.engines.vllm",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
}
PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
PORT = 8000


class NamedServer(LLMServer):
    """Its engine attaches under the replica's id, by which the router knows it."""

    async def __init__(self, llm_config: LLMConfig) -> None:
        transfer = llm_config.engine_kwargs["kv_transfer_config"]
        options = transfer.get("kv_connector_extra_config", {}) | {"name": worker_name()}
        llm_config.update_engine_kwargs(
            kv_transfer_config=transfer | {"kv_connector_extra_config": options}
        )
        await super().__init__(llm_config)


class OpenAIRouter(KVClusterRouter):
    """Keys the parsed OpenAI request as the engines will."""

    def initialize_state(self, arguments: list[str], **connection: Any) -> None:
        """`arguments` are the flags of `vllm serve` that shape a prompt's tokens."""
        super().initialize_state(**connection)
        self._arguments = arguments
        self._builder: asyncio.Future[Any] | None = None

    async def request_of(self, pending_request: PendingRequest) -> kvcluster.Request | None:
        path = PATHS.get(pending_request.metadata.call_method)
        if path is None:
            return None
        if self._builder is None:
            self._builder = asyncio.ensure_future(asyncio.to_thread(self._make_builder))
        builder = await asyncio.shield(self._builder)
        body = pending_request.args[0].model_dump(exclude_unset=True, by_alias=True)
        return await builder.build_async(body, path=path)

    def _make_builder(self) -> Any:
        from kvcluster.engines.vllm import RequestBuilder  # it takes seconds, so not on the loop

        return RequestBuilder(self._arguments)


def llm_config(model: str, on_gpus: bool) -> LLMConfig:
    engine = {
        "max_model_len": 2048,
        "enable_prompt_tokens_details": True,
        "kv_transfer_config": CONNECTOR,
    }
    if on_gpus:
        engine |= {"gpu_memory_utilization": 0.85}  # the rest is for the shard's pool
    else:
        engine |= {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 128 << 20}
        engine |= {"block_size": 32, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    router = RequestRouterConfig(
        request_router_class=OpenAIRouter,
        request_router_kwargs={
            "arguments": [model, "--served-model-name=chat", "--max-model-len=2048"]
        },
    )
    return LLMConfig(
        model_loading_config={"model_id": "chat", "model_source": model},
        engine_kwargs=engine,
        server_cls=NamedServer,
        placement_group_config={"bundles": [{"GPU": 1} if on_gpus else {"CPU": 0.5}]},
        deployment_config={
            "num_replicas": 2,
            "ray_actor_options": {"num_cpus": 0},
            "request_router_config": router,
        },
    )


def take_turn(messages: list[dict[str, str]]) -> dict[str, Any]:
    """Adds a question and its answer to `messages`, and returns the answer's usage."""
    messages.append({"role": "user", "content": "Tell me more."})
    request = urllib.request.Request(
        f"http://127.0.0.1:{PORT}{PATHS['chat']}",
        json.dumps({"model": "chat", "messages": messages, "max_tokens": 4}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as reply:
        answer = json.load(reply)
    messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
    return answer["usage"]


def chat() -> None:
    histories = {
        topic: [{"role": "system", "content": f"These are long notes about {topic}. " * 30}]
        for topic in ("rivers", "bridges", "harbours", "canals")
    }
    for turn in range(3):
        # The chats begin at once, which spreads them over the replicas.
        with ThreadPoolExecutor(1 if turn else len(histories)) as clients:
            usages = list(clients.map(take_turn, histories.values()))
        for topic, usage in zip(histories, usages, strict=True):
            cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
            print(f"{topic}, turn {turn}: reused {cached} of {usage['prompt_tokens']} tokens")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    ray.init(address="auto")
    config = llm_config(sys.argv[1], on_gpus="GPU" in ray.cluster_resources())
    ingress = {"ray_actor_options": {"num_cpus": 0}}
    serve.start(http_options={"host": "127.0.0.1", "port": PORT})
    serve.run(
        build_openai_app({"llm_configs": [config], "ingress_deployment_config": ingress}),
        name="chat",
    )
    try:
        chat()
    finally:
        serve.delete("chat")
