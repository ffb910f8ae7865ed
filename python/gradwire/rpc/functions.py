"""Functions that end later than they return."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

__all__ = ["async_execution"]

P = ParamSpec("P")
F = TypeVar("F", bound=torch.futures.Future[Any])


def async_execution(fn: Callable[P, F]) -> Callable[P, F]:
    """Marks a function that returns a future. Its call ends with that, and holds no thread.

    An `async def` needs no mark.
    """

    @functools.wraps(fn)
    def marked(*args: P.args, **kwargs: P.kwargs) -> F:
        return fn(*args, **kwargs)

    vars(marked)["_wrapped_async_rpc_function"] = fn
    return marked
