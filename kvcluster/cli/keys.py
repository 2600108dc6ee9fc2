"""`kvcluster keys`: the block keys of requests that are given as JSON, one a line."""

import dataclasses
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from kvcluster.errors import ConfigError, RequestHashError, one_line
from kvcluster.keys.hasher import BlockHasher
from kvcluster.keys.namespace import Namespace
from kvcluster.keys.request import Media, Request
from kvcluster.model.spec import ModelSpec

_UNDECODED = re.compile("[\udc80-\udcff]")


def run(
    model: str,
    file: str | Path,
    *,
    block_size: int = 16,
    dtype: str | None = None,
    revision: str | None = None,
    weights: str | None = None,
) -> None:
    """A bad line's error is its answer, and no failure of the command."""
    spec = ModelSpec.from_hf(model, revision=revision, dtype=dtype, weights=weights)
    if spec.weights is None:
        spec = dataclasses.replace(spec, weights=f"unidentified:{revision or ''}")
    hasher = BlockHasher(Namespace.of(spec, block_size))
    for number, line in enumerate(read_lines(file), 1):
        if line is None or line:
            print(json.dumps(_answer(hasher, line, number)), flush=True)


def read_lines(file: str | Path) -> Iterator[str | None]:
    """Each line, stripped, as it arrives. None stands for one that cannot be decoded."""
    source: Any
    try:
        source = nullcontext(sys.stdin.buffer) if str(file) == "-" else open(file, "rb")  # noqa: SIM115
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    with source as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        is_utf8 = encoding.startswith("utf-8")
        text = io.TextIOWrapper(raw, encoding, "surrogateescape" if is_utf8 else "replace")
        try:
            for line in text:
                is_damaged = _UNDECODED.search(line) if is_utf8 else "\ufffd" in line
                # Files that were joined keep a byte order mark at each seam.
                yield None if is_damaged else line.lstrip("\ufeff").strip()
        finally:
            text.detach()  # Or else it would close stdin.


def _answer(hasher: BlockHasher, line: str | None, number: int) -> dict[str, object]:
    try:
        hashes = hasher.hash(parse_request(line))
    except RequestHashError as error:
        return {"error": one_line(error), "reason": error.reason, "line": number}
    return {"keys": [key.hex() for key in hashes.first(hashes.num_blocks)]}


def parse_request(line: str | None) -> Request:
    """Checks the shape, and leaves the values to the hasher."""
    if line is None:
        raise RequestHashError("the line is not valid text: save the file as UTF-8", "syntax")
    try:
        parsed = json.loads(line, object_pairs_hook=_unique_fields)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise RequestHashError(f"expected one JSON object a line: {problem}", "syntax") from None
    except (ValueError, RecursionError) as error:
        raise RequestHashError(f"cannot read the line: {error}", "syntax") from None
    fields = _known_fields(parsed, "a request", ("tokens", "media", "lora", "salt"))
    tokens, media = fields["tokens"], fields["media"]
    if not isinstance(tokens, list) or not set(map(type, tokens)) <= {int}:
        raise RequestHashError("tokens must be a list of integers", "token")
    if not isinstance(media, list | None):
        raise RequestHashError("media must be a list", "media")
    items = [Media(**_known_fields(each, "a media item", ("id", "runs"))) for each in media or ()]
    return Request(tokens, media=items, lora=fields["lora"], salt=fields["salt"])


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the field {name!r} is given twice")
        fields[name] = value
    return fields


def _known_fields(value: object, what: str, names: tuple[str, ...]) -> dict[str, Any]:
    """A missing field reads as null."""
    if not isinstance(value, dict):
        raise RequestHashError(f"{what} must be a JSON object", "syntax")
    for name in value:
        if name not in names:
            known = ", ".join(names)
            raise RequestHashError(f"{what} has no field {name!r}, only {known}", "unknown")
    return {name: value.get(name) for name in names}
