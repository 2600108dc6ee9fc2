"""A Ray Serve request router on top of `Cluster.route`. docs/routing.md shows its use."""

import asyncio
import inspect
import logging
import time
import weakref
from collections import Counter
from collections.abc import Awaitable
from typing import Any

from ray import serve
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from kvcluster.client.adapters import ClusterControls
from kvcluster.client.cluster import Cluster
from kvcluster.client.routing import Route
from kvcluster.deploy.entry import connect
from kvcluster.errors import KVClusterError, one_line
from kvcluster.keys.request import Request

__all__ = ["KVClusterRouter", "worker_name"]

logger = logging.getLogger("ray.serve")

_RECONNECT_S = 2.0


def worker_name() -> str:
    """The name that the calling replica must attach under, for the router to know it."""
    return str(serve.get_replica_context().replica_id.unique_id)


class KVClusterRouter(RequestRouter):  # type: ignore[misc]
    """Ranks replicas by `route`. Serve takes the first that is under `max_ongoing_requests`.

    Whatever goes wrong with the cache, the request goes to the shortest queue.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._address: tuple[str | None, str | None] = None, None
        self._cluster: Cluster | None = None
        self._connecting: asyncio.Future[None] | None = None
        self._failed_at: float | None = None
        self._routes: dict[str, tuple[Request, dict[str, Route]]] = {}
        self._running: dict[str, tuple[str, int]] = {}

    def initialize_state(self, name: str | None = None, redis_url: str | None = None) -> None:
        """Takes `request_router_kwargs`, which are those of `kvcluster.connect`."""
        self._address = name, redis_url

    def request_of(
        self, pending_request: PendingRequest
    ) -> Request | Awaitable[Request | None] | None:
        """The first `Request` among the call's arguments. Override it to build one from others,
        as a coroutine if that takes time."""
        arguments = (*pending_request.args, *pending_request.kwargs.values())
        return next((each for each in arguments if isinstance(each, Request)), None)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        replicas = {each.replica_id.unique_id: each for each in candidate_replicas}
        ranked: list[RunningReplica] = []
        if pending_request:
            pending_request.routing_context.should_backoff = True  # every replica is offered
            try:
                names = await self._rank(pending_request, replicas)
                ranked = [replicas.pop(name) for name in names if name in replicas]
            except Exception as error:  # Serve would leave the request waiting for ever
                logger.warning("kvcluster could not route a request: %s", one_line(error))
        return [*([each] for each in ranked), list(replicas.values())]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        key, name = pending_request.metadata.internal_request_id, replica_id.unique_id
        request, routes = self._routes.pop(key, (None, {}))
        if request is None or self._cluster is None or (route := routes.get(name)) is None:
            return
        if result is not None:  # otherwise the caller sends it, and we would not hear of its end
            self._running[key] = name, route.prefill_tokens
            ClusterControls(self._cluster).note_load(name, self._sent()[name])
            result.add_done_callback(lambda _: self._running.pop(key, None))
        if route.pulled_tokens:
            asyncio.get_running_loop().run_in_executor(None, self._cluster.prefetch, request, name)

    async def _rank(
        self, pending_request: PendingRequest, replicas: dict[str, RunningReplica]
    ) -> list[str]:
        key = pending_request.metadata.internal_request_id
        # Serve asks again while all are full, and `route` would count each as another request.
        if key not in self._routes:
            request = self.request_of(pending_request)
            if inspect.isawaitable(request):
                request = await request
            if request is None or (cluster := await self._connected()) is None:
                return []
            routes = await cluster.route_async(
                request, candidates=list(replicas), loads=self._loads(replicas)
            )
            self._routes[key] = request, {route.worker: route for route in routes}
            weakref.finalize(pending_request, self._routes.pop, key, None)
        return list(self._routes[key][1])

    def _loads(self, replicas: dict[str, RunningReplica]) -> dict[str, int]:
        """What this router has sent and not seen end, or what a replica reports if that is more."""
        sent = self._sent()
        return {
            name: max(sent[name], (replica.routing_stats or {}).get("queued_tokens", 0))
            for name, replica in replicas.items()
        }

    def _sent(self) -> Counter[str]:
        sent: Counter[str] = Counter()
        for name, num_tokens in list(self._running.values()):
            sent[name] += num_tokens
        return sent

    async def _connected(self) -> Cluster | None:
        """Requests wait for the first attempt to connect, and for no later one."""
        loop = asyncio.get_running_loop()
        if self._connecting is None:
            self._connecting = loop.run_in_executor(None, self._connect)
        if self._failed_at is None:
            await asyncio.shield(self._connecting)
        elif self._connecting.done() and time.monotonic() > self._failed_at + _RECONNECT_S:
            self._connecting = loop.run_in_executor(None, self._connect)
        return self._cluster

    def _connect(self) -> None:
        try:
            self._cluster = connect(self._address[0], redis_url=self._address[1])
        except KVClusterError as error:
            if self._failed_at is None:
                logger.warning("kvcluster is unreachable, so routing is by queue: %s", error)
            self._failed_at = time.monotonic()
        else:
            self._failed_at = None
