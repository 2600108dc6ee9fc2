"""What the scheduler half and the worker halves tell each other, through vLLM."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvcluster.keys.request import Request

if TYPE_CHECKING:
    KVConnectorHandshakeMetadata = object
    KVConnectorMetadata = object
    KVConnectorWorkerMetadata = object
else:
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        KVConnectorHandshakeMetadata,
        KVConnectorMetadata,
        KVConnectorWorkerMetadata,
    )


@dataclass(frozen=True, kw_only=True)
class Load:
    request_id: str
    request: Request
    start: int
    """The engine has the tokens before this."""
    stop: int
    block_ids: list[list[int | None]]


@dataclass(frozen=True, kw_only=True)
class Save:
    """Its blocks are kept from reuse until every rank has reported its number."""

    number: int
    request: Request
    block_ids: list[list[int | None]]
    boundaries: list[int]
    """In blocks: where window tails are worth keeping, besides the deployment's interval."""
    age_s: float
    """Of the request. An age and not a time, since ranks may be on other machines."""


@dataclass
class Step(KVConnectorMetadata):
    weights: str | None = None
    """A version to move to, before this step's loads and saves."""
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    is_idle: bool = False
    """The engine has nothing to compute, and steps only to hear from the connector."""
    counts: Counter[str] = field(default_factory=Counter)
    adapters: dict[str, str] | None = None
    """Digests by name, when they have changed."""
    prefills: list[tuple[int, float]] = field(default_factory=list)
    """Tokens and seconds, for the cluster's choice between pulling and computing."""


@dataclass
class SaveReport(KVConnectorWorkerMetadata):
    ended_saves: Counter[int]
    """How many ranks are done with each, stored or not."""

    def aggregate(self, other: "SaveReport") -> "SaveReport":
        return SaveReport(self.ended_saves + other.ended_saves)


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    weights: str | None
    """What the rank found its weights to be, if it could tell."""
