"""Actor calls that end by a deadline, and fail with kvcluster's own errors."""

import contextlib
import pickle
import threading
import time
from concurrent.futures import Future
from typing import Any

import ray

from kvcluster.errors import KVClusterError, UnavailableError, one_line
from kvcluster_actors.names import namespace_of, shard_actor_names

_FIND_S = 30.0
_INLINE_BYTES = 90_000  # Ray sends an argument of over 100 KiB through its object store
_finders = threading.BoundedSemaphore(64)


def result(reference: Any, timeout_s: float, what: str) -> Any:
    try:
        # To Ray, a timeout of 0 has at times meant none.
        return ray.get(reference, timeout=max(timeout_s, 1e-3))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, KVClusterError):
            raise error.cause from None
        raise UnavailableError(f"{what} failed: {one_line(error.cause)}") from None
    except ray.exceptions.GetTimeoutError:
        raise UnavailableError(f"{what} did not answer in time") from None
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"{what} failed: {one_line(error)[:300]}") from None


def call(actor: Any, deadline: float, method: str, *arguments: object) -> Any:
    return result(getattr(actor, method).remote(*arguments), deadline - time.monotonic(), method)


def call_peer(actor: Any, deadline: float, method: str, *arguments: object) -> Any:
    """Makes one of `PeerApi`'s calls on a shard actor. A long prompt's keys go in pieces, since the
    object store is several milliseconds slower, and may be full of other jobs' objects."""
    packed = pickle.dumps(arguments)
    pieces = (packed[at : at + _INLINE_BYTES] for at in range(0, len(packed), _INLINE_BYTES))
    return result(actor.peer_call.remote(method, *pieces), deadline - time.monotonic(), method)


def call_shards(deployment: str, timeout_s: float, method: str, *arguments: object) -> list[Any]:
    """Calls all of a deployment's shard actors at once. Returns the answers that came in time."""
    deadline, calls, answers = time.monotonic() + timeout_s, [], []
    for name in shard_actor_names(deployment):
        with contextlib.suppress(UnavailableError):
            actor = find_actor(name, namespace_of(deployment), deadline)
            if hasattr(actor, method):  # an older release's may lack it
                calls.append(getattr(actor, method).remote(*arguments))
    for pending in calls:
        with contextlib.suppress(KVClusterError):
            answers.append(result(pending, deadline - time.monotonic(), method))
    return answers


class NoSuchActorError(UnavailableError):
    """Ray's head has said so. Any other failure to find an actor leaves open that it exists."""


def find_actor(name: str, namespace: str, deadline: float | None = None) -> Any:
    """`ray.get_actor` takes no timeout and waits for Ray's head, so it runs on a spare thread."""
    deadline = time.monotonic() + _FIND_S if deadline is None else deadline
    found: Future[Any] = Future()

    def find() -> None:
        try:
            found.set_result(ray.get_actor(name, namespace=namespace))
        except Exception as error:
            found.set_exception(error)
        finally:
            _finders.release()

    if _finders.acquire(timeout=max(deadline - time.monotonic(), 0)):
        threading.Thread(target=find, name="kvcluster-find", daemon=True).start()
    try:
        return found.result(max(deadline - time.monotonic(), 0))
    except ValueError:
        raise NoSuchActorError(f"Ray has no actor {name} in {namespace}") from None
    except (TimeoutError, ray.exceptions.RayError) as error:
        raise UnavailableError(f"Ray did not say where {name} is: {one_line(error)}") from None
