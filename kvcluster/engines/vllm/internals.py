"""Reaches the parts of vLLM that its connector interface does not hand over.

A connector is not given the model, and is told of neither new weights nor a plain reset of the
prefix cache. Without these, it could not know whose KV it stores.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from kvcluster.errors import ConfigError


def find_caller(kind: type) -> Any:
    """Returns the nearest object of that class whose method is running in this thread, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(caller := frame.f_locals.get("self"), kind):
            return caller
    return None


def require_caller(kind: type) -> Any:
    if (caller := find_caller(kind)) is None:
        raise ConfigError(f"the kvcluster connector must be set up by a {kind.__name__} of vLLM's")
    return caller


def observe(
    target: Any,
    method: str,
    *,
    before: Callable[[], object] = lambda: None,
    after: Callable[[Any], object] = lambda result: None,
) -> None:
    """Runs these around each call of one object's method, which is otherwise left as it is."""
    original = getattr(target, method)

    @functools.wraps(original)
    def observed(*arguments: Any, **options: Any) -> Any:
        before()
        result = original(*arguments, **options)
        after(result)
        return result

    setattr(target, method, observed)
