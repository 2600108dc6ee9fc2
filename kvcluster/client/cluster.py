"""A connection to a deployment."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from kvcluster.client.choosing import choose_shard
from kvcluster.client.confirming import Confirmer
from kvcluster.client.identity import Identity
from kvcluster.client.lookup import Lookup, look_up
from kvcluster.client.status import describe
from kvcluster.errors import ConfigError, KVClusterError, RequestHashError
from kvcluster.index.directory import Directory
from kvcluster.index.opening import open_index
from kvcluster.keys.parallel import Rank
from kvcluster.keys.request import Request
from kvcluster.metrics.counters import Counters
from kvcluster.model.spec import ModelSpec
from kvcluster.shard.api import ControlApi
from kvcluster.store.invalidation import Selector, name_digest

if TYPE_CHECKING:
    from kvcluster.client.worker import Worker


class Cluster:
    """Made by `kvcluster.local`, `deploy` or `connect`. Safe from many threads.

    It talks to the index and to shards on this machine. Only `invalidate` may need Ray.
    """

    def __init__(
        self,
        name: str,
        redis_url: str,
        index_timeout_s: float,
        control: ControlApi,
        model: ModelSpec | None = None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self.redis_url = redis_url
        """What another process passes to `connect`. It includes the password, if there is one."""
        self._model = model
        self._control = control
        self._on_close = on_close
        self._index = open_index(redis_url, name, index_timeout_s)
        self._directory = Directory(self._index.index, time.monotonic)
        self._confirmer = Confirmer(self._directory)
        self._counters = Counters()
        self._workers: list[Worker] = []

    def attach(
        self,
        name: str,
        *,
        node: int | None = None,
        shard: int | None = None,
        model: ModelSpec | None = None,
        weights: str | None = None,
        rank: Rank = Rank(),  # noqa: B008
        block_size: int | None = None,
        endpoint: str | None = None,
        labels: Mapping[str, str] | None = None,
        adapters: Mapping[str, str] | None = None,
    ) -> "Worker":
        """Registers an engine and maps the pool of a shard on this machine.

        `node`, and `shard` within it, pick that shard; left out, it is the one on torch's current
        GPU. `model` defaults to the deployment's, and `weights` replaces the model's version.
        A parallel engine attaches each `rank` under one name. `adapters` are digests by name.
        `block_size` is for an engine that chooses its own, in a deployment with no model set.
        """
        # Here, so that a scheduler never imports torch.
        from kvcluster.client.worker import Worker
        from kvcluster.transfer.engine_copy import current_gpu

        labels, adapters = dict(labels or {}), dict(adapters or {})
        texts = [name, endpoint or "", weights or "", *chain(*labels.items(), *adapters.items())]
        if not name or not all(isinstance(text, str) for text in texts):
            raise ConfigError(
                "a worker needs a name; it, endpoint, weights, labels and adapters must be text"
            )
        shards = list(self._directory.refresh().shards.values())
        on_gpus = any(each.placement.gpu for each in shards)
        record = choose_shard(shards, node, shard, current_gpu() if on_gpus else None)
        model = model or self._model or (record.geometry.model if record.geometry else None)
        if not isinstance(model, ModelSpec):
            raise ConfigError("pass model=ModelSpec.from_hf(...), or set model in the config")
        if weights is not None:
            model = dataclasses.replace(model, weights=weights)
        worker = Worker(
            Identity(
                name=name,
                model=model,
                rank=rank,
                block_size=record.block_size if block_size is None else block_size,
                endpoint=endpoint,
                labels=labels,
                adapters=adapters,
            ),
            record,
        )
        self._workers.append(worker)
        return worker

    def lookup(self, request: Request, *, worker: str | None = None) -> Lookup:
        """How much of the request the cluster has, for the named worker or else the best placed.

        With no worker live, it looks in the namespaces that shards still hold pages of. A bad
        request or an index outage is a miss with a `reason`.
        """
        self._counters.add("lookups")
        try:
            return look_up(self._directory, request, worker)
        except RequestHashError as error:
            self._counters.add(f"uncacheable.{error.reason}")
            return Lookup(reason=str(error))
        except KVClusterError as error:
            self._counters.add("failed_lookups")
            return Lookup(reason=str(error))

    def invalidate(
        self, *, weights: str | None = None, lora: str | None = None, salt: str | None = None
    ) -> int:
        """Drops, on every shard, the pages that match all that is given, and voids the saves and
        loads of them that have begun. Returns how many pages went. It does not need Redis.

        Raises `UnavailableError` if some shard could neither be reached nor stopped.
        """
        given = [each for each in (weights, lora, salt) if each is not None]
        if not given or not all(isinstance(each, str) for each in given):
            raise ConfigError("invalidate needs weights, lora or salt, as text")
        return self._control.invalidate(
            Selector(weights=weights, lora=name_digest(lora), salt=name_digest(salt))
        )

    def status(self) -> dict[str, Any]:
        """The live shards and workers, as JSON-ready data. Figures are up to a heartbeat old."""
        return describe(self.name, self._index.kind, self._directory.refresh())

    def stats(self) -> dict[str, int]:
        """This connection's counters. One that is still zero is absent."""
        return self._counters.snapshot()

    def close(self) -> None:
        """Closes its workers. A local cluster stops; any other deployment goes on."""
        try:
            while self._workers:
                self._workers.pop().close()
            self._confirmer.close()
            self._index.close()
        finally:
            self._on_close()

    def _confirm(self, request: Request, worker: str, weights: str, max_tokens: int) -> int:
        return self._confirmer.confirm(request, worker, weights, max_tokens)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
