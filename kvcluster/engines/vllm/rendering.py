"""From the body of a request to one of vLLM's APIs, to the prompt that its engine is given."""

import copy
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from kvcluster.engines.vllm.releases.frontend import Frontend
from kvcluster.errors import RequestHashError

Body = Mapping[str, Any]
Prompt = Mapping[str, Any]
"""vLLM's `EngineInput`."""

_CHAT_ONLY_FIELDS = (
    ChatCompletionRequest.model_fields.keys() - AnthropicMessagesRequest.model_fields
)


class BodyRenderer:
    def __init__(self, args: Any) -> None:
        """`args` are the parsed flags of `vllm serve`."""
        self._frontend = Frontend(args)
        self._renderer = self._frontend.renderer
        self._has_tool_server = bool(args.tool_server)
        self._by_path = {
            "/v1/chat/completions": self._chat,
            "/v1/completions": self._completion,
            "/v1/messages": self._messages,
            "/v1/responses": self._responses,
        }

    async def render(self, body: Body, path: str | None) -> Prompt:
        """Without a path, the body's fields choose the API. Raises `RequestHashError`, or
        whatever vLLM raises for a body that it refuses."""
        if path is not None:
            for known, render in self._by_path.items():
                if urlsplit(path).path.rstrip("/").endswith(known):
                    return await render(body)
            raise RequestHashError(f"path {path!r} is not one of {', '.join(self._by_path)}")
        if "messages" in body:
            return await self._chat_or_messages(body)
        return await (self._responses if "input" in body else self._completion)(body)

    async def _chat_or_messages(self, body: Body) -> Prompt:
        """Each of the two APIs drops the other's fields in silence, so a body can fit both."""
        has_system, has_chat_fields = bool(body.get("system")), _has_chat_fields(body)
        if has_system != has_chat_fields:
            return await (self._messages if has_system else self._chat)(body)
        try:
            request = _validate(AnthropicMessagesRequest, body)
        except Exception:
            return await self._chat(body)
        converted = await self._frontend.to_chat(request)
        has_options = request.tools or request.thinking or request.output_config
        if converted.messages == body["messages"] and not has_options:
            return await self._chat(body)  # the conversion changed nothing
        try:
            as_chat = await self._chat(body)
        except Exception:
            return await self._render_chat(converted)
        try:
            as_messages = await self._render_chat(converted)
        except Exception:
            return as_chat
        if as_chat["prompt_token_ids"] != as_messages["prompt_token_ids"]:
            raise RequestHashError(
                "the body fits both /v1/chat/completions and /v1/messages, which give it "
                "different tokens; say which with path="
            )
        return as_chat

    async def _chat(self, body: Body) -> Prompt:
        return await self._render_chat(_validate(ChatCompletionRequest, body))

    async def _messages(self, body: Body) -> Prompt:
        request = _validate(AnthropicMessagesRequest, body)
        return await self._render_chat(await self._frontend.to_chat(request))

    async def _render_chat(self, request: Any) -> Prompt:
        _, prompts = _accepted(await self._renderer.render_chat(request))
        return _only(prompts)

    async def _completion(self, body: Body) -> Prompt:
        request = CompletionRequest.model_validate(dict(body))
        return _only(_accepted(await self._renderer.render_completion(request)))

    async def _responses(self, body: Body) -> Prompt:
        if self._renderer.model_config.runner_type != "generate":
            raise RequestHashError("a pooling model's body cannot be keyed")
        request = _validate(ResponsesRequest, body)
        if request.previous_response_id is not None:
            raise RequestHashError(
                "previous_response_id names a history that only the engine's server holds"
            )
        if self._has_tool_server and any(tool.type != "function" for tool in request.tools or ()):
            raise RequestHashError("a built-in tool's text comes from the engines' --tool-server")
        prompt: Prompt = _accepted(await self._renderer.render_responses(request)).engine_input
        return prompt


def _has_chat_fields(body: Body) -> bool:
    """Whether the body or a message has a field that chat reads and /v1/messages does not."""
    messages = body["messages"] if isinstance(body["messages"], list) else []
    return any(body[name] is not None for name in _CHAT_ONLY_FIELDS & body.keys()) or any(
        value is not None and name not in ("role", "content")
        for message in messages
        if isinstance(message, Mapping)
        for name, value in message.items()
    )


def _validate(schema: Any, body: Body) -> Any:
    # vLLM's validators and templates write to what they are given.
    return schema.model_validate(copy.deepcopy(dict(body)))


def _accepted(result: Any) -> Any:
    if error := getattr(result, "error", None):
        raise RequestHashError(f"vLLM refuses the body: {error.message}")
    return result


def _only(prompts: list[Prompt]) -> Prompt:
    if len(prompts) != 1:
        raise RequestHashError(f"the body has {len(prompts)} prompts; build one at a time")
    return prompts[0]
