"""One generation's step-cache state, which travels as tensors."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextvars import ContextVar, Token
from dataclasses import dataclass
from typing import Self

import torch

from kvcluster.engines.diffusers.branches import BRANCHES, POSITIVE, Stamp
from kvcluster.engines.diffusers.policy import BranchState
from kvcluster.errors import ConfigError, MismatchError

_FORMAT = 1


@dataclass(frozen=True)
class Progress:
    """Where a request is, as of its latest call."""

    step: int = -1
    timestep: float = math.nan
    called: int = 0
    """A bit for each branch that was called in this step."""
    guided_calls: int = 0

    def after(self, branch: str, timestep: float, is_guided: bool) -> "Progress":
        """A branch may sit out some steps, so its own calls cannot count them."""
        bit = 1 << BRANCHES.index(branch)
        is_new = not self.called or self.called & bit or abs(timestep - self.timestep) > 0
        return Progress(
            self.step + bool(is_new),
            timestep,
            bit if is_new else self.called | bit,
            self.guided_calls + is_guided,
        )


class StepRequest:
    """Made by `StepCache.request` or `resume`. Use it from one thread or task at a time.

    `with request:` covers a whole generation, and `with request.step():` a part of one.
    """

    def __init__(
        self,
        active: "ContextVar[StepRequest | None]",
        num_steps: int,
        guided: bool,
        rank: int | None,
    ) -> None:
        if isinstance(num_steps, bool) or not isinstance(num_steps, int) or num_steps < 1:
            raise ConfigError(f"num_steps must be a whole number from 1 up, not {num_steps!r}")
        if rank is not None and (not isinstance(rank, int) or rank not in range(len(BRANCHES))):
            raise ConfigError(f"rank must be 0, 1 or None, not {rank!r}")
        self._active = active
        self._num_steps = num_steps
        self._is_guided = bool(guided)
        self._rank = rank
        self._progress = Progress()
        self._states: dict[str, BranchState] = {}
        self._counts = {
            f"{what}.{each}": 0 for what in ("computed", "skipped") for each in BRANCHES
        }
        self._tokens: list[Token[StepRequest | None]] = []
        self._is_closed = False

    @contextlib.contextmanager
    def step(self, *, guided: bool | None = None) -> Iterator[None]:
        """The transformer's calls in this block are this request's.

        `guided` replaces the request's own setting for the block. The tensors are freed when the
        last step has run, and on an exception, after which a retry computes its step in full.
        """
        self._require_open()
        token, was_guided, before = self._active.set(self), self._is_guided, self._progress
        self._is_guided = was_guided if guided is None else guided
        try:
            yield
        except BaseException:
            self._states.clear()
            self._progress = before
            raise
        finally:
            self._is_guided = was_guided
            self._active.reset(token)
        if self._is_last(self._progress):
            self._states.clear()

    def export(self) -> dict[str, torch.Tensor]:
        """Copies on the CPU, for `StepCache.resume` on the same weights. The request stays open."""
        self._require_open()
        numbers = {"format": _FORMAT, "num_steps": self._num_steps, "guided": self._is_guided}
        numbers |= dataclasses.asdict(self._progress) | self._counts
        tensors = {name: _scalar(value) for name, value in numbers.items()}
        for branch, state in self._states.items():
            tensors[f"{branch}.modulated"] = state.modulated.to("cpu", copy=True).contiguous()
            tensors[f"{branch}.residual"] = state.residual.to("cpu", copy=True).contiguous()
            tensors[f"{branch}.accumulated"] = _scalar(state.accumulated)
        return tensors

    def stats(self) -> dict[str, int]:
        """Calls by `computed.BRANCH` and `skipped.BRANCH`. One that is still zero is absent."""
        return {name: count for name, count in self._counts.items() if count}

    def close(self) -> None:
        """Frees the tensors, whether the generation has finished or not."""
        self._is_closed = True
        self._states.clear()

    def __enter__(self) -> Self:
        self._require_open()
        self._tokens.append(self._active.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._active.reset(self._tokens.pop())

    def _locate(self, declared: Stamp | None, timestep: float) -> tuple[str, Progress]:
        """A call's branch, and where the request will be once that call has succeeded."""
        self._require_open()
        if declared:
            branch = declared.branch
        elif not self._is_guided:
            branch = POSITIVE
        else:
            branch = BRANCHES[self._progress.guided_calls % 2 if self._rank is None else self._rank]
        is_guided = self._is_guided and (declared is None or declared.may_be_guided)
        return branch, self._progress.after(branch, timestep, is_guided)

    def _is_last(self, progress: Progress) -> bool:
        return progress.step >= self._num_steps - 1

    def _commit(self, branch: str, progress: Progress, state: BranchState, skipped: bool) -> None:
        self._progress = progress
        self._states[branch] = state
        self._counts[f"{'skipped' if skipped else 'computed'}.{branch}"] += 1

    def _require_open(self) -> None:
        if self._is_closed:
            raise ConfigError("this step-cache request is closed")


class _Entries:
    """An exported state, read once. What is left in `unread` was not expected."""

    def __init__(self, exported: Mapping[str, torch.Tensor]) -> None:
        if not isinstance(exported, Mapping):
            raise MismatchError(f"state must be what export gave, not a {type(exported).__name__}")
        self.unread = dict(exported)

    def tensor(self, name: str) -> torch.Tensor:
        if not isinstance(found := self.unread.pop(name, None), torch.Tensor):
            raise MismatchError(f"the exported state has no tensor {name}")
        return found.detach().clone()

    def number(self, name: str) -> float:
        if (found := self.tensor(name)).numel() != 1:
            raise MismatchError(f"the exported state's {name} is not one number")
        return float(found)

    def whole(self, name: str) -> int:
        if not (found := self.number(name)).is_integer():
            raise MismatchError(f"the exported state's {name} is not a whole number")
        return int(found)


def import_request(
    active: ContextVar[StepRequest | None], exported: Mapping[str, torch.Tensor], rank: int | None
) -> StepRequest:
    """Raises `MismatchError`, naming the entry, for anything that `export` did not give."""
    read = _Entries(exported)
    if (version := read.whole("format")) != _FORMAT:
        raise MismatchError(f"the exported state's format is {version}, and ours is {_FORMAT}")
    request = StepRequest(active, read.whole("num_steps"), bool(read.whole("guided")), rank)
    request._progress = Progress(
        step=read.whole("step"),
        timestep=read.number("timestep"),
        called=read.whole("called"),
        guided_calls=read.whole("guided_calls"),
    )
    request._counts = {name: read.whole(name) for name in request._counts}
    for branch in BRANCHES:
        if any(str(name).startswith(f"{branch}.") for name in read.unread):
            request._states[branch] = BranchState(
                read.tensor(f"{branch}.modulated"),
                read.tensor(f"{branch}.residual"),
                read.number(f"{branch}.accumulated"),
            )
    if read.unread:
        raise MismatchError(f"the exported state has an unknown entry {next(iter(read.unread))}")
    return request


def _scalar(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
