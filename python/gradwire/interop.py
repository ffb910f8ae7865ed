"""Calls between Python and Rust workers of one group.

Nothing is pickled. What crosses is `None`, `bool`, `int`, `float`, `str`, `bytes`, tensors, and
lists, tuples and dicts of those. A Rust struct is a dict, and a Rust tuple arrives as a list.
Gradients follow the tensors.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from ._torch import agent, serving
from ._torch.calls import RemoteFn

__all__ = ["RemoteFn", "serve"]

F = TypeVar("F", bound=Callable[..., Any])


def serve(name: str) -> Callable[[F], F]:
    """Lets Rust workers call the decorated function as `name`. It must come before `init_rpc`.

    A function of one parameter gets the Rust argument as it is. Any other gets a tuple's items.
    """
    RemoteFn(name)

    def register(function: F) -> F:
        if agent.running is not None:
            raise RuntimeError(f"{name!r} must be served before `init_rpc` is called")
        if name in serving.named:
            raise ValueError(f"the function {name!r} is served twice")
        parameters = [*inspect.signature(function).parameters.values()]
        takes_one = len(parameters) == 1 and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL

        def run(argument: Any) -> Any:
            if argument is None and not takes_one:
                argument = []
            is_spread = isinstance(argument, list) and not takes_one
            return serving.run(function, argument if is_spread else (argument,), None)

        serving.named[name] = run
        return function

    return register
