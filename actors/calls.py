"""Actor calls that end by a deadline, and fail with kvcluster's own errors."""

import time
from typing import Any

import ray

from kvcluster.errors import KVClusterError, UnavailableError, one_line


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


def find_actor(name: str, namespace: str) -> Any:
    try:
        return ray.get_actor(name, namespace=namespace)
    except (ValueError, ray.exceptions.RayError):
        raise UnavailableError(f"Ray has no actor {name} in {namespace}") from None
