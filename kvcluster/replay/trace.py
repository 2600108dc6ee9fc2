"""Reads a trace in Mooncake's format: one JSON object a line."""

import codecs
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvcluster.errors import ConfigError

BLOCK_TOKENS = 512
_WIDE_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    """Since the trace's first request."""
    num_tokens: int
    blocks: tuple[int, ...]
    """Its whole blocks. Two requests share a number only if they share all before it."""


@dataclass(frozen=True)
class Trace:
    arrivals: list[Arrival]
    """In order of time."""
    block_tokens: int

    @property
    def num_tokens(self) -> int:
        return sum(each.num_tokens for each in self.arrivals)

    def loadable(self, arrival: Arrival) -> tuple[int, ...]:
        """At least one token is always computed."""
        return arrival.blocks[: (arrival.num_tokens - 1) // self.block_tokens]


def read_trace(path: Path, block_tokens: int = BLOCK_TOKENS) -> Trace:
    """Raises `ConfigError` with the line and the cause."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    try:
        return trace_of(_rows(data), block_tokens)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def trace_of(rows: Iterable[tuple[int, Any]], block_tokens: int = BLOCK_TOKENS) -> Trace:
    """From each line's number and its JSON value."""
    requests = []
    for line, row in rows:
        try:
            requests.append(_request(row, block_tokens))
        except ConfigError as error:
            raise ConfigError(f"line {line}: {error}") from None
    if not requests:
        raise ConfigError("the trace has no requests")
    requests.sort(key=lambda each: each[0])  # a recorder writes a line when its request ends
    numbers: dict[tuple[int, int | str], int] = {}
    arrivals = []
    for at_ms, num_tokens, ids in requests:
        block = -1
        blocks = tuple(block := numbers.setdefault((block, each), len(numbers)) for each in ids)
        arrivals.append(Arrival((at_ms - requests[0][0]) / 1000, num_tokens, blocks))
    return Trace(arrivals, block_tokens)


def _rows(data: bytes) -> Iterator[tuple[int, Any]]:
    if data.startswith(b"\x1f\x8b"):
        raise ConfigError("it is compressed; unpack it with gunzip")
    encoding = next((name for bom, name in _WIDE_BOMS if data.startswith(bom)), "utf-8")
    # Bytes that are not UTF-8 can only be in text, where they need only stay distinct.
    text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "replace")
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):  # joined files have a BOM at each joint
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too large")
                raise ConfigError(
                    f"line {number}: not JSON ({cause}); each line must be one whole object"
                ) from None


def _request(row: Any, block_tokens: int) -> tuple[float, int, list[int | str]]:
    if not isinstance(row, dict):
        raise ConfigError("each line must be one JSON object")
    for field in ("timestamp", "input_length", "hash_ids"):
        if field not in row:
            raise ConfigError(f"{field} is missing")
    at_ms, length, ids = row["timestamp"], row["input_length"], row["hash_ids"]
    if type(at_ms) not in (int, float) or not abs(at_ms) < 1e18:
        raise ConfigError(f"timestamp must be a number of milliseconds, not {_short(at_ms)}")
    if type(length) not in (int, float) or not 0 < length < 1e18 or length % 1:
        raise ConfigError(f"input_length must be a whole number above 0, not {_short(length)}")
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise ConfigError(f"hash_ids must be a list of integers or strings, not {_short(ids)}")
    whole = int(length) // block_tokens
    # None at all is how a recorder writes a request that could not be keyed.
    if ids and not whole <= len(ids) <= math.ceil(length / block_tokens):
        raise ConfigError(
            f"{len(ids)} hash_ids do not fit an input_length of {length} in blocks of "
            f"{block_tokens} tokens; give the trace's block size with --block-size"
        )
    return at_ms, int(length), ids[:whole]


def _short(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
