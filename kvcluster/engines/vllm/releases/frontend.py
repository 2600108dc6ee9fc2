"""vLLM's API server without an engine: its flags, its renderer and its Anthropic conversion."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from vllm import AsyncEngineArgs
from vllm.config import DeviceConfig, VllmConfig
from vllm.entrypoints.anthropic import serving as anthropic
from vllm.entrypoints.launchers.render.app_state import init_render_app_state
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

try:
    from vllm.entrypoints.common.cli_args import make_arg_parser
except ImportError:  # 0.32
    from vllm.entrypoints.launchers.cli_args import make_arg_parser

__all__ = ["Frontend", "make_arg_parser"]


class Frontend:
    """It is set up by the code of vLLM's render server, which knows its own release's flags."""

    def __init__(self, args: Any) -> None:
        """`args` are the parsed flags of `vllm serve`."""
        if args.tool_parser_plugin:
            ToolParserManager.import_tool_parser(args.tool_parser_plugin)
        if args.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
        engine = AsyncEngineArgs.from_cli_args(args)
        model = engine.create_model_config()
        model.quantization = None  # or the config would ask this machine for its kernels
        config = VllmConfig(
            model_config=model,
            device_config=DeviceConfig("cpu"),
            structured_outputs_config=engine.create_structured_outputs_config(),
        )
        # A scheduler neither connects to the engines' tool server nor logs their requests.
        quiet = SimpleNamespace(**vars(args) | {"tool_server": None, "enable_log_requests": False})
        state = SimpleNamespace()
        with ThreadPoolExecutor(1) as thread:  # the caller's thread may be running a loop
            thread.submit(asyncio.run, init_render_app_state(config, state, quiet)).result()
        self.renderer = state.online_renderer
        """vLLM's `OnlineRenderer`."""
        self._merges_system = state.serving_render._merge_inline_system  # noqa: SLF001
        resolver = getattr(anthropic, "DisabledThinkingEffortResolver", _EffortResolver)
        self._efforts = resolver(self.renderer, args.anthropic_disabled_thinking_effort)

    async def to_chat(self, request: Any) -> Any:
        """Returns the chat request that the server makes of an `AnthropicMessagesRequest`."""
        return anthropic.AnthropicServingMessages.to_chat_completion_request(
            request,
            merge_inline_system=self._merges_system,
            disabled_thinking_effort=await self._efforts.resolve_for(request),
        )


class _EffortResolver(anthropic.AnthropicServingMessages):  # type: ignore[misc]
    """0.32 finds the effort that stands for disabled thinking in a class that needs an engine.
    This gives that class only what the search reads."""

    def __init__(self, renderer: Any, effort: str) -> None:
        self.online_renderer = renderer
        self.model_config = renderer.model_config
        self._disabled_thinking_effort = None if effort == "auto" else effort

    async def resolve_for(self, request: Any) -> Any:
        is_disabled = request.thinking and request.thinking.type == "disabled"
        return await self._get_disabled_thinking_effort() if is_disabled else "none"
