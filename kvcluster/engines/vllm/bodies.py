"""From an OpenAI-style request body to the `Request` that an engine will key it by."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from vllm import AsyncEngineArgs
from vllm.config import DeviceConfig, VllmConfig
from vllm.entrypoints.launchers.cli_args import (
    make_arg_parser,
    resolve_default_chat_template_kwargs,
)
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.renderers import renderer_from_config
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvcluster.engines.vllm.requests import Adapters, embedded_spans, media_item
from kvcluster.errors import ConfigError, RequestHashError, one_line
from kvcluster.keys.request import Request


class RequestBuilder:
    """Runs vLLM's own chat template, tokenizer and media processor. It loads no weights."""

    def __init__(
        self, arguments: Sequence[str], *, adapters: Mapping[str, str | os.PathLike[str]] = {}
    ) -> None:
        """`arguments` are those of the engines' `vllm serve`. `adapters` are folders by name, for
        those that are not in its `--lora-modules`."""
        args = _parse(arguments)
        self._names = args.served_model_name or [args.model]
        self._folders = {each.name: each.path for each in args.lora_modules or ()}
        self._folders |= {name: os.fspath(folder) for name, folder in adapters.items()}
        self._adapters = Adapters()
        engine = AsyncEngineArgs.from_cli_args(args)
        model = engine.create_model_config()
        model.quantization = None  # or the config would ask this machine for its kernels
        config = VllmConfig(model_config=model, device_config=DeviceConfig("cpu"))
        self._renderer = OnlineRenderer(
            model,
            renderer_from_config(config),
            request_logger=None,
            chat_template=load_chat_template(args.chat_template),
            chat_template_content_format=args.chat_template_content_format,
            trust_request_chat_template=args.trust_request_chat_template,
            trust_request_mm_kwargs=args.trust_request_mm_kwargs,
            enable_auto_tools=args.enable_auto_tool_choice,
            exclude_tools_when_tool_choice_none=args.exclude_tools_when_tool_choice_none,
            tool_parser=args.tool_call_parser,
            tool_strict_level=args.tool_strict_level,
            reasoning_parser=args.reasoning_parser or None,
            default_chat_template_kwargs=resolve_default_chat_template_kwargs(args),
        )

    def build(self, body: Mapping[str, Any]) -> Request:
        """For the body of a chat completion, or of a completion with one prompt.

        Raises `KVClusterError`, with the cause, for one that an engine would refuse or not cache.
        """
        return asyncio.run(self.build_async(body))

    async def build_async(self, body: Mapping[str, Any]) -> Request:
        try:
            lora = await asyncio.to_thread(self._lora, body.get("model"))
            return _to_request(await self._render(body), lora)
        except RequestHashError:
            raise
        except Exception as error:
            raise RequestHashError(f"vLLM refuses the body: {one_line(error)[:300]}") from None

    async def _render(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        if "messages" in body:
            result = await self._renderer.render_chat(ChatCompletionRequest.model_validate(body))
        else:
            result = await self._renderer.render_completion(CompletionRequest.model_validate(body))
        if not isinstance(result, tuple | list):
            raise RequestHashError(f"vLLM refuses the body: {result.error.message}")
        prompts: list[Mapping[str, Any]] = result[1] if isinstance(result, tuple) else result
        if len(prompts) != 1:
            raise RequestHashError(f"the body has {len(prompts)} prompts; build one at a time")
        return prompts[0]

    def _lora(self, name: str | None) -> str | None:
        if name in self._folders:
            lora = SimpleNamespace(lora_int_id=name, lora_name=name, lora_path=self._folders[name])
            return self._adapters.digest(lora)
        if name and name not in self._names:
            raise RequestHashError(f"{name!r} is neither the model nor a known adapter", "lora")
        return None


def _parse(arguments: Sequence[str]) -> Any:
    if isinstance(arguments, str):
        raise ConfigError("arguments must be a list, such as [model, '--max-model-len', '8192']")
    try:
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(list(arguments))
    except SystemExit:  # it has printed why
        raise ConfigError("these are not arguments of vllm serve") from None
    args.model = args.model_tag or args.model
    return args


def _to_request(prompt: Mapping[str, Any], lora: str | None) -> Request:
    values = prompt.get("prompt_embeds")
    media = [
        media_item(identifier, position)
        for modality, positions in prompt.get("mm_placeholders", {}).items()
        for identifier, position in zip(prompt["mm_hashes"][modality], positions, strict=True)
    ]
    return Request(
        prompt.get("prompt_token_ids") or [0] * len(prompt["prompt_embeds"]),
        media=sorted(media, key=lambda item: item.runs[0]),
        lora=lora,
        salt=prompt.get("cache_salt") or None,
        embeddings=embedded_spans(values, prompt.get("is_token_ids")),
    )
