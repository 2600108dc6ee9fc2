"""The two guidance branches, and the stamp that says which one a prediction is for."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

from kvcluster.errors import ConfigError

POSITIVE, NEGATIVE = BRANCHES = ("positive", "negative")
"""In the order of the guidance ranks, and of a guided step's calls."""

# What diffusers' pipelines, and the guiders of its modular ones, pass to `cache_context`.
_CONTEXTS = {"cond": POSITIVE, "uncond": NEGATIVE, "pred_cond": POSITIVE, "pred_uncond": NEGATIVE}


class Stamp(NamedTuple):
    branch: str
    may_be_guided: bool = True


_stamp: ContextVar[Stamp | None] = ContextVar("kvcluster_guidance_stamp", default=None)


def stamp(branch: str) -> AbstractContextManager[None]:
    """Marks this thread's or task's predictions as `positive` or `negative`, for the block."""
    return stamped(Stamp(_checked(branch, "stamp")))


@contextlib.contextmanager
def stamped(value: Stamp) -> Iterator[None]:
    token = _stamp.set(value)
    try:
        yield
    finally:
        _stamp.reset(token)


def declared_branch(hint: object, context: str | None) -> Stamp | None:
    """The call's hint, else our stamp, else diffusers' context. None leaves it to inference."""
    if hint is not None:
        return Stamp(_checked(hint, "hint"))
    if (ours := _stamp.get()) or context is None:
        return ours
    return Stamp(_checked(_CONTEXTS.get(context, context), "stamp"))


def _checked(branch: object, source: str) -> str:
    if not isinstance(branch, str) or branch not in BRANCHES:
        raise ConfigError(f"the branch {source} must be 'positive' or 'negative', not {branch!r}")
    return branch
