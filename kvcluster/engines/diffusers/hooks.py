"""diffusers hooks that skip a transformer's blocks, and leave the rest of its forward pass alone.

embedders ─► first block ─► … ─► last block ─► head
             decides                           stores the residual, or adds it
"""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.hooks import BaseState, StateManager

from kvcluster.engines.diffusers.extractors import Extractor, hooked_modules
from kvcluster.engines.diffusers.policy import BranchState, Policy

_NAME = "kvcluster_step_cache"


@dataclass
class Pass:
    """One forward pass. It changes no request, so one that raises leaves no trace."""

    policy: Policy
    previous: BranchState | None
    """None if the blocks must run."""
    state: BranchState | None = None
    """The branch's next one: known at the first block on a skip, and otherwise at the head."""
    skips: bool = False
    entering: tuple[torch.Tensor, torch.Tensor] | None = None
    """The first block's input, and the same after modulation."""


class _ContextListener(StateManager):  # type: ignore[misc]
    """diffusers tells each `StateManager` of a hook about `cache_context`, for all threads."""

    def __init__(self) -> None:
        super().__init__(BaseState)
        self.name: ContextVar[str | None] = ContextVar("kvcluster_cache_context", default=None)

    def set_context(self, context: Any) -> None:
        self.name.set(getattr(context, "name", context))  # older versions pass the name itself


class _RootHook(ModelHook):  # type: ignore[misc]
    _is_stateful = True

    def __init__(self, call: Callable[..., Any], reset: Callable[[], None]) -> None:
        super().__init__()
        self.listener = _ContextListener()
        self._call = call
        self._reset = reset

    def new_forward(self, module: Any, *args: Any, branch: object = None, **kwargs: Any) -> Any:
        forward = self.fn_ref.original_forward
        return self._call(forward, args, kwargs, branch, self.listener.name.get())

    def reset_state(self, module: Any) -> Any:
        self._reset()
        return module


class _BlockHook(ModelHook):  # type: ignore[misc]
    def __init__(
        self, current: ContextVar[Pass | None], extractor: Extractor, block: Any, is_first: bool
    ) -> None:
        super().__init__()
        self._current = current
        self._extractor = extractor
        self._names = parameter_names(block)
        self._is_first = is_first

    def new_forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if current := self._current.get():
            arguments = dict(zip(self._names, args, strict=False)) | kwargs
            if self._is_first:
                self._decide(current, module, arguments)
            if current.skips:
                unchanged = tuple(arguments[name] for name in self._extractor.returns)
                return unchanged if len(unchanged) > 1 else unchanged[0]
        return self.fn_ref.original_forward(*args, **kwargs)

    @torch.no_grad()
    def _decide(self, current: Pass, block: Any, arguments: Mapping[str, Any]) -> None:
        modulated = self._extractor.modulate(block, arguments).detach()
        # A copy, since some families' blocks add to their input in place.
        current.entering = (arguments["hidden_states"].clone(), modulated)
        if current.previous:
            current.state = current.policy.after_skip(current.previous, modulated)
            current.skips = current.state is not None


class _HeadHook(ModelHook):  # type: ignore[misc]
    """Works on the head's input, so the residual covers a ControlNet's additions between blocks."""

    def __init__(self, current: ContextVar[Pass | None]) -> None:
        super().__init__()
        self._current = current

    def pre_forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if (current := self._current.get()) and current.entering:
            hidden, modulated = current.entering
            if current.skips and current.state:
                args = (hidden + current.state.residual, *args[1:])
            else:
                current.state = BranchState(modulated, args[0].detach() - hidden)
        return args, kwargs


def parameter_names(module: Any) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def is_hooked(transformer: Any) -> bool:
    return HookRegistry.check_if_exists_or_initialize(transformer).get_hook(_NAME) is not None


def add_hooks(
    transformer: Any,
    extractor: Extractor,
    current: ContextVar[Pass | None],
    call: Callable[..., Any],
    reset: Callable[[], None],
) -> None:
    """`call` stands in for the forward pass, and `reset` hears that a pipeline has ended."""
    blocks, head = hooked_modules(transformer, extractor)
    hooks = [(transformer, _RootHook(call, reset)), (head, _HeadHook(current))]
    hooks += [(each, _BlockHook(current, extractor, each, each is blocks[0])) for each in blocks]
    for module, hook in hooks:
        HookRegistry.check_if_exists_or_initialize(module).register_hook(hook, _NAME)


def remove_hooks(transformer: Any) -> None:
    HookRegistry.check_if_exists_or_initialize(transformer).remove_hook(_NAME, recurse=True)
