"""torch's optimizers without their wrappers for the compiler and the profiler.

Those import `torch._dynamo` on first use, which takes seconds, and triple the cost of a small step.
Nothing is compiled here, so we call what they wrap. A user's class, or hook, gets the usual path.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def _unwrapped(optimizer_class: type, name: str) -> Callable[..., Any] | None:
    """A method of one of torch's own classes, unless somebody else has wrapped it too."""
    if not optimizer_class.__module__.startswith("torch.optim."):
        return None
    return _unwrap(getattr(optimizer_class, name))


@cache
def _unwrap(wrapped: Callable[..., Any]) -> Callable[..., Any] | None:
    def is_foreign(function: Callable[..., Any]) -> bool:
        # `functools.wraps` copies `__module__`, so ask where the code is from.
        return not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")

    function: Callable[..., Any] = inspect.unwrap(wrapped, stop=is_foreign)
    return None if is_foreign(function) else function


def method(optimizer: Any, name: str) -> Callable[..., Any]:
    function = None if name in vars(optimizer) else _unwrapped(type(optimizer), name)
    return getattr(optimizer, name) if function is None else partial(function, optimizer)


def construct(factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(factory, type) and issubclass(factory, Optimizer)):
        return factory(*args, **kwargs)
    add_param_group = _unwrapped(factory, "add_param_group")
    if add_param_group is None:
        return factory(*args, **kwargs)
    optimizer: Any = object.__new__(factory)
    optimizer.add_param_group = partial(add_param_group, optimizer)
    optimizer.__init__(*args, **kwargs)
    del optimizer.add_param_group
    return optimizer


def step(optimizer: Any) -> None:
    function = _unwrapped(type(optimizer), "step")
    if (
        function is None
        or "step" in vars(optimizer)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or optimizer.defaults.get("differentiable")
    ):
        optimizer.step()
    else:
        with torch.no_grad():
            function(optimizer)
