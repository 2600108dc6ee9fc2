"""Reaches a deployment's supervisor without its index."""

from contextlib import closing

from kvcluster.config.schema import Timeouts
from kvcluster.protocol.control import ControlApi
from kvcluster.rpc.calls import Channel
from kvcluster.rpc.sockets import connect_local
from kvcluster.store.invalidation import Selector


class Control:
    """Implements `ControlApi`: by the supervisor's socket on its machine, and elsewhere by Ray."""

    def __init__(
        self, deployment: str, socket: str, timeouts: Timeouts, *, is_local: bool = False
    ) -> None:
        self._deployment = deployment
        self._socket = socket
        self._timeouts = timeouts
        self._is_local = is_local

    def invalidate(self, selector: Selector) -> int:
        timeout_s = self._timeouts.invalidation_s + self._timeouts.call_s
        if self._is_local or self._is_on_this_machine():
            with closing(Channel(self._socket)) as channel:
                return channel.bind(ControlApi, timeout_s).invalidate(selector)
        from kvcluster.deploy import on_ray

        with on_ray.joined_ray():
            return on_ray.invalidate(self._deployment, self._socket, selector, timeout_s)

    def flush(self) -> None:
        """Only on the supervisor's machine."""
        timeout_s = self._timeouts.flush_s + 2 * self._timeouts.call_s
        with closing(Channel(self._socket)) as channel:
            channel.bind(ControlApi, timeout_s).flush()

    def _is_on_this_machine(self) -> bool:
        try:
            connect_local(self._socket, self._timeouts.call_s).close()
        except OSError:
            return False
        return True
