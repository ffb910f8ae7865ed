"""Calls, and the end of a worker, with the private names that programs take from torch's module."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from .. import trace
from .._torch import agent, calls, lifecycle, pickling, references, serving
from .._torch.agent import View, WorkerInfo
from .._torch.calls import Destination, RemoteFn
from .._torch.futures import Future
from .._torch.options import DEFAULT_SHUTDOWN_TIMEOUT, UNSET_RPC_TIMEOUT
from .._torch.references import RRef
from .internal import PythonUDF, _internal_rpc_pickler

__all__ = [
    "AllGatherStates",
    "RRef",
    "WorkerInfo",
    "get_rpc_timeout",
    "get_worker_info",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

P = ParamSpec("P")
R = TypeVar("R")


def rpc_sync(
    to: Destination,
    func: Callable[..., Any] | RemoteFn,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Any:
    """Runs `func` on the worker `to`, and gives its result or raises its exception.

    `timeout` is in seconds, and 0 is none. No other thread may change a tensor among the arguments
    until this returns.
    """
    if isinstance(func, RemoteFn):
        return calls.send_data(to, func, args, kwargs, timeout).wait()
    return calls.call(to, func, args, kwargs, timeout)


def rpc_async(
    to: Destination,
    func: Callable[..., Any] | RemoteFn,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Future[Any]:
    """Starts `func` on the worker `to`. The future is torch's, and can also be awaited.

    The arguments are copied at once. It blocks only while 512 MiB are queued for that worker.
    """
    if isinstance(func, RemoteFn):
        future = calls.send_data(to, func, args, kwargs, timeout)
    else:
        future = calls.send(to, func, args, kwargs, timeout)
    if (batch := vars(_thread_local_var).get("future_list")) is not None:
        batch.append(future)
    return future


def remote(
    to: Destination,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> RRef[Any]:
    """Starts `func` on the worker `to`, which keeps the result. The reference works at once."""
    return references.create(to, func, args, kwargs, timeout)


def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """Describes that worker, or else this one."""
    return agent.current().get_worker_info(worker_name)


def get_view() -> View:
    """The members that the group has agreed on. While they are agreeing on others, it waits.

    It raises if this worker has lost a member and no further view will come: in a group of a fixed
    size, or with a `NoQuorumError`. It is not torch's.
    """
    number, members = agent.current().worker.view()
    return View(number, tuple(WorkerInfo._known(*member) for member in members))


def get_rpc_timeout() -> float:
    """The default timeout of calls, in seconds."""
    return agent.current().worker.timeout


def shutdown(graceful: bool = True, timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    """Stops this worker, whatever the outcome. `init_rpc` may then be called again.

    If it is `graceful`, it serves calls until all work has ended and, unless the group is dynamic
    or elastic, every worker has called this. A worker that has died then makes it raise. `timeout`
    is in seconds, and 0 is none.
    """
    running, why = agent.current(), "it was shut down without waiting"
    try:
        if graceful:
            started = time.monotonic()
            if not running.is_static_group:
                running.withdraw()
            elif running.store is not None:
                # A group that met elsewhere may have Rust workers, which enter no such barrier.
                _leave_store_in_turn(running, timeout)
            if (path := os.environ.get("GRADWIRE_TRACE")) and running.info.id == 0:
                trace.save(path)
            running.worker.shutdown(_left(timeout, started))
    except BaseException as error:
        why = f"its shutdown failed: {error!r}"
        raise
    finally:
        lifecycle.stop(why)


def _leave_store_in_turn(running: agent.Agent, timeout: float) -> None:
    """The last to leave a `file://` store deletes it, unless another is leaving at the same time.

    That must be over before `shutdown` returns anywhere, and the file is opened for the next group.
    """
    if running.info.id != 0:
        running.leave_store()
    _wait_all_workers(timeout)
    running.leave_store()


def _left(timeout: float, started: float) -> float:
    return max(timeout - (time.monotonic() - started), 1e-6) if timeout > 0 else 0


# The rest is private in torch.

PyRRef = RRef
_thread_local_var = threading.local()
_default_pickler: Any = _internal_rpc_pickler


class AllGatherStates:
    """For programs that build gathers of their own on it."""

    def __init__(self) -> None:
        self.gathered_objects: dict[str, Any] = {}
        self.proceed_signal = threading.Event()


def _is_current_rpc_agent_set() -> bool:
    return agent.running is not None


_get_current_rpc_agent = agent.current


def _set_rpc_timeout(seconds: float) -> None:
    agent.current().worker.timeout = seconds


def _require_initialized(func: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(func)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        agent.current()
        return func(*args, **kwargs)

    return checked


def _all_gather(
    obj: object, worker_names: Iterable[str] | None = None, timeout: float = UNSET_RPC_TIMEOUT
) -> dict[str, Any]:
    """Each worker's `obj` by its name. As in torch, only a `timeout` given here ends the wait."""
    worker, started = agent.current().worker, time.monotonic()
    names, payload = list(worker_names or []) or None, pickling.pack(obj, has_edges=False)
    gathered = worker.all_gather(names, payload, _left(timeout, started))
    values = {name: pickling.unpack(value) for name, value in gathered.items()}
    if 0 < timeout < time.monotonic() - started:
        raise RuntimeError(f"RPC ran for more than its timeout: a gather took over {timeout} s")
    return values


def _barrier(worker_names: Iterable[str]) -> None:
    _all_gather(None, worker_names)


def _wait_all_workers(timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    agent.current().worker.barrier(timeout)


@contextlib.contextmanager
def _wait_all() -> Iterator[None]:
    """Waits at its end for the futures that this thread's `rpc_async` has given inside it."""
    _thread_local_var.future_list = []
    try:
        yield
    finally:
        torch.futures.wait_all(vars(_thread_local_var).pop("future_list"))


def _run_serialized(pickled: bytes, table: list[Any]) -> Any:
    return serving.run(*_internal_rpc_pickler.deserialize(pickled, table))


@contextlib.contextmanager
def _use_rpc_pickler(rpc_pickler: Any) -> Iterator[None]:
    """Has `rpc_pickler.serialize` encode the requests of all threads."""
    global _default_pickler

    def reroute(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        return _run_serialized, rpc_pickler.serialize(PythonUDF(func, args, kwargs or {})), None

    outer = _default_pickler, calls.reroute
    _default_pickler, calls.reroute = rpc_pickler, reroute
    try:
        yield
    finally:
        _default_pickler, calls.reroute = outer
