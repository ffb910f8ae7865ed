"""The caller's side of a call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _native
from . import agent, contexts, pickling, requests, serving, tensors
from .errors import Raised
from .futures import Future
from .options import UNSET_RPC_TIMEOUT

Destination = str | int | agent.WorkerInfo
Route = tuple[str | int, str, float, _native.Context | None]


class RemoteFn:
    """A function that a worker serves by `name`: a Rust worker's, or one marked with `serve`.

    Give it to `rpc_sync` or `rpc_async` in place of a function. One argument arrives as itself,
    several as a tuple, and none as `()`.
    """

    def __init__(self, name: str) -> None:
        if not 0 < len(name.encode()) <= 255 or name.startswith("gradwire."):
            raise ValueError(
                f"{name!r} cannot name a function: a name has 1 to 255 bytes, and does not begin "
                "with 'gradwire.'"
            )
        self.name = name

    def __repr__(self) -> str:
        return f"RemoteFn({self.name!r})"


#: Wraps a call that a pickler of the program's own is to encode.
reroute: Callable[[Any, Any, Any], tuple[Any, Any, Any]] | None = None


def label(function: object) -> str:
    """What errors, `gradwire status` and traces call it."""
    try:
        name = function.__qualname__  # type: ignore[attr-defined]
        return f"{function.__module__}.{name.removeprefix('_VariableFunctionsClass.')}"
    except AttributeError:
        if isinstance(function, functools.partial):
            return label(function.func)
        return getattr(function, "__qualname__", None) or label(type(function))


def prepare(
    to: Destination,
    function: Callable[..., Any] | RemoteFn,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    timeout: float,
    name: str | None = None,
    loans: list[tensors.Loan] | None = None,
) -> tuple[Route, pickling.Payload]:
    if not callable(function):
        raise TypeError(f"function should be callable, and {function!r} is not")
    callee, context = agent.callee(to), contexts.current.get()
    call = function, tuple(args) if args else (), kwargs
    if reroute is not None:
        call = reroute(*call)
    request = requests.pack(call, context is not None and torch.is_grad_enabled(), callee, loans)
    return (callee, name or label(function), timeout, context), request


def unwrap(value: Any) -> Any:
    if type(value) is Raised:
        raise value.exception()
    return value


def _read(callee: str | int, reply: pickling.Payload) -> Any:
    return unwrap(pickling.unpack(reply, callee))


def call(
    to: Destination,
    function: Callable[..., Any],
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
    name: str | None = None,
) -> Any:
    worker = agent.current().worker
    loans: list[tensors.Loan] = []
    route, request = prepare(to, function, args, kwargs, timeout, name, loans)
    try:
        reply = worker.call(route, request)
    except BaseException:
        tensors.secure(loans)
        raise
    return unwrap(pickling.unpack(reply, route[0]))


def send(
    to: Destination,
    function: Callable[..., Any],
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
    name: str | None = None,
) -> Future[Any]:
    worker = agent.current().worker
    route, request = prepare(to, function, args, kwargs, timeout, name)
    future: Future[Any] = Future()
    future._decode = functools.partial(_read, route[0])
    future._reply = worker.send(route, request, future._settle)
    return future


def send_data(
    to: Destination,
    function: RemoteFn,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    timeout: float,
) -> Future[Any]:
    if kwargs:
        raise TypeError(f"{function} takes no keyword arguments: give it a dict for a struct")
    worker, context = agent.current().worker, contexts.current.get()
    argument = None if not args else args[0] if len(args) == 1 else tuple(args)
    request = serving.to_data(argument, context is not None and torch.is_grad_enabled())
    future: Future[Any] = Future()
    future._decode = serving.from_data
    route = agent.callee(to), function.name, timeout, context
    future._reply = worker.send_data(route, request, future._settle)
    return future
