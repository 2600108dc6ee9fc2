"""What the scheduler half and the worker halves tell each other, through vLLM."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvcluster.keys.request import Request

if TYPE_CHECKING:
    KVConnectorMetadata = object
    KVConnectorWorkerMetadata = object
else:
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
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
    """Its blocks are kept from reuse until every rank has given its receipt."""

    receipt: int
    request: Request
    block_ids: list[list[int | None]]
    boundaries: list[int]
    """In blocks: where window tails are worth keeping, besides the deployment's interval."""
    age_s: float
    """Of the request. An age and not a time, since ranks may be on other machines."""


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Asks each rank for a `Finding`, before the step's forward pass."""

    number: int
    follows_reset: bool
    """The engine holds no KV from before this step."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    survey: int
    name: str
    """What the rank calls the weights that it holds now."""
    first_name: str
    """The version with which the engine started."""
    is_mixed: bool
    """The engine may still hold KV that other weights computed."""


@dataclass(frozen=True)
class Version:
    """What the findings of a survey came to. A rank gives its receipt once it has attached."""

    weights: str
    survey: int
    receipt: int


@dataclass
class Step(KVConnectorMetadata):
    survey: Survey | None = None
    version: Version | None = None
    receipt: int | None = None
    """To give in this step's own report, which also has the step's failed loads."""
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    is_empty: bool = False
    """It schedules no tokens, though other steps may be in flight."""
    may_wait: bool = False
    """Nothing waits for it but the connector's own transfers."""
    counts: Counter[str] = field(default_factory=Counter)
    adapters: dict[str, str] | None = None
    """Digests by name, when they have changed."""
    prefills: list[tuple[int, float]] = field(default_factory=list)
    """Tokens and seconds, for the cluster's choice between pulling and computing."""


@dataclass
class Report(KVConnectorWorkerMetadata):
    """One rank's, until vLLM has added up those of a step."""

    receipts: list[int] = field(default_factory=list)
    findings: dict[int, Finding] = field(default_factory=dict)
    """By rank."""
    is_alarmed: bool = False
    """The weights have changed since the last survey."""
    is_off: bool = False
    """The connector does not fit this release of vLLM, so a rank moves nothing."""

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.receipts + other.receipts,
            self.findings | other.findings,
            self.is_alarmed or other.is_alarmed,
            self.is_off or other.is_off,
        )
