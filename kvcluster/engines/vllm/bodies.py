"""From an API request's body to the `Request` that an engine will key it by."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvcluster.engines.vllm.releases.frontend import make_arg_parser
from kvcluster.engines.vllm.rendering import BodyRenderer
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
        self._renderer = BodyRenderer(args)

    def build(self, body: Mapping[str, Any], *, path: str | None = None) -> Request:
        """For the body of a chat completion, a completion with one prompt, an Anthropic message
        or a response. `path` is where it was posted, such as "/v1/messages". Without it, the
        body's fields choose the API.

        Raises `KVClusterError`, with the cause, for a body that an engine would refuse or not
        cache, and for one without a path that two APIs would read differently.
        """
        return asyncio.run(self.build_async(body, path=path))

    async def build_async(self, body: Mapping[str, Any], *, path: str | None = None) -> Request:
        try:
            lora = await asyncio.to_thread(self._lora, body.get("model"))
            return _to_request(await self._renderer.render(body, path), lora)
        except RequestHashError:
            raise
        except Exception as error:
            raise RequestHashError(f"vLLM refuses the body: {one_line(error)[:300]}") from None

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
