"""References to values that stay on one worker."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from .. import _native
from . import agent, calls, contexts, pickling, requests, serving
from .agent import WorkerInfo
from .futures import Future
from .options import UNSET_RPC_TIMEOUT

T = TypeVar("T")


class RRef(Generic[T]):
    """A reference to a value on its *owner*, which frees it once every holder has let go or died.

    `RRef(value)` makes one to a value here. It can go anywhere inside arguments and results.
    """

    _type: Future[type] | None = None
    _known_attributes: frozenset[str] = frozenset()

    def __init__(self, value: T, type_hint: object = None) -> None:
        if (running := agent.running) is None:
            raise RuntimeError(
                "Current RPC agent is not set! Did you initialize the RPC framework? An RRef "
                "needs a worker: call `init_rpc` first."
            )
        self._reference, self._agent = running.worker.keep(value), running

    @classmethod
    def _of(cls, reference: _native.Reference) -> "RRef[Any]":
        rref = object.__new__(cls)
        rref._reference, rref._agent = reference, agent.current()
        return rref

    def _check_alive(self, action: str) -> None:
        if self._agent is not agent.running:
            raise RuntimeError(
                f"Cannot call {action} after deletion. The worker that held it has shut down, or "
                "is that of the process that forked this one."
            )

    def owner(self) -> WorkerInfo:
        return WorkerInfo._known(*self._reference.owner())

    def owner_name(self) -> str:
        return self._reference.owner()[0]

    def is_owner(self) -> bool:
        return self._reference.is_owner()

    def confirmed_by_owner(self) -> bool:
        return self._reference.is_owner() or self._reference.is_confirmed()

    def local_value(self) -> T:
        """The value itself, once it exists. It is an error anywhere but on the owner."""
        value: T = calls.unwrap(self._reference.local())
        return value

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        """A copy of the value, or on the owner the value itself."""
        self._check_alive("to_here() on it")
        if self._reference.is_owner():
            return self.local_value()
        value: T = self._on_owner(calls.call, _fetch, (), timeout, "RRef.to_here")
        return value

    def rpc_sync(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """`rref.rpc_sync().method(x)` runs the value's method on the owner, and waits for it."""
        return _Proxy(self, calls.call, timeout)

    def rpc_async(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """As `rpc_sync`, but gives a future."""
        return _Proxy(self, calls.send, timeout)

    def remote(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """As `rpc_sync`, but leaves the result on the owner, and gives a reference to it."""
        return _Proxy(self, create, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs a backward pass from the value, in that context or else only on the owner."""
        if self.is_owner():
            return _backward(self, dist_autograd_ctx_id, retain_graph)
        if dist_autograd_ctx_id == -1:
            raise RuntimeError("User RRefs require 'dist_autograd_ctx_id' to be specified")
        token = contexts.current.set(contexts.find(dist_autograd_ctx_id))
        try:
            arguments = dist_autograd_ctx_id, retain_graph
            self._on_owner(calls.call, _backward, arguments, UNSET_RPC_TIMEOUT, "RRef.backward")
        finally:
            contexts.current.reset(token)

    def _on_owner(
        self, start: Callable[..., Any], function: Any, args: Any, timeout: float, name: str
    ) -> Any:
        try:
            return start(self._reference.owner()[0], function, (self, *args), None, timeout, name)
        except _native.RpcError as error:
            if self._reference.has_failed():
                error.args = (f"RRef creation failed: {error}",)
            raise

    def _get_future(self) -> Future[None]:
        """Ends when the value exists."""
        future: Future[None] = Future()
        future._reply = self._agent.worker.created(self._reference, future._settle)
        return future

    def _get_type(self, timeout: float = UNSET_RPC_TIMEOUT, blocking: bool = True) -> Any:
        if self._type is None or _has_failed(self._type):
            self._type = self._on_owner(calls.send, _type_of, (), timeout, "RRef._get_type")
        return self._type.wait() if blocking else self._type

    def __reduce__(self) -> tuple[Callable[[int], "RRef[Any]"], tuple[int]]:
        if not pickling.is_in_call():
            raise RuntimeError(
                "Can not pickle rref in python pickler: it can only travel in a call, since its "
                "owner could not count any other copy"
            )
        return _arrived, (pickling.attach_reference(self._lend()),)

    def _lend(self) -> _native.Reference:
        self._check_alive("fork an UserRRef")
        return self._reference

    def __repr__(self) -> str:
        return f"{'OwnerRRef' if self.is_owner() else 'UserRRef'}({self._reference})"


requests.rref_type = RRef


def create(
    to: calls.Destination,
    function: Callable[..., Any],
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    timeout: float,
    name: str | None = None,
) -> RRef[Any]:
    worker = agent.current().worker
    return RRef._of(worker.remote(*calls.prepare(to, function, args, kwargs, timeout, name)))


class _Proxy:
    def __init__(self, rref: RRef[Any], start: Callable[..., Any], timeout: float) -> None:
        self.__call = functools.partial(_call_method, rref, start, timeout)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self.__call, method)


def _call_method(
    rref: RRef[Any],
    start: Callable[..., Any],
    timeout: float,
    method: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # As in torch, `remote()` refuses a wrong name at once, and not when its result is used.
    if start is create and method not in rref._known_attributes:
        rref._on_owner(calls.call, _look_up, (method,), timeout, f"RRef.{method}")
        rref._known_attributes |= {method}
    return rref._on_owner(start, _invoke, (method, args, kwargs), timeout, f"RRef.{method}")


def _has_failed(future: Future[Any]) -> bool:
    return future.done() and future._outcome is not None and future._outcome[1] is not None


def _arrived(index: int) -> RRef[Any]:
    return RRef._of(pickling.arrived_reference(index))


# These run on the owner.


def _fetch(rref: RRef[Any]) -> Any:
    return rref._reference.local()


def _type_of(rref: RRef[Any]) -> type:
    return type(rref.local_value())


def _look_up(rref: RRef[Any], method: str) -> None:
    getattr(rref.local_value(), method)


def _invoke(rref: RRef[Any], method: str, args: Any, kwargs: Any) -> Any:
    return serving.run(getattr(rref.local_value(), method), args, kwargs)


def _backward(rref: RRef[Any], context_id: int, retain_graph: bool) -> None:
    if not isinstance(loss := rref.local_value(), Tensor):
        raise RuntimeError(
            f"RRef should contain a tensor for .backward(), not a {type(loss).__name__}"
        )
    if context_id == -1:
        loss.backward(retain_graph=retain_graph)
    else:
        contexts.backward(context_id, [loss], retain_graph)
