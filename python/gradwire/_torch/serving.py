"""The callee's side of a call. The extension calls a `Server` on the threads of its pool."""

import logging
import threading
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import TYPE_CHECKING, Any

import torch

from .. import _native
from . import agent, contexts, pickling, requests, saved, sweep, tensors
from .errors import Raised

if TYPE_CHECKING:
    import asyncio

_log = logging.getLogger("gradwire")

LOOP_THREAD = "gradwire-asyncio"

#: The functions that Rust workers can call, each given its one argument.
named: dict[str, Callable[[Any], Any]] = {}

#: Ends a call with a value, which may be `Raised`. It is told whether the call is in a context.
Respond = Callable[[_native.Responder, Any, bool], None]


class Later:
    """The result of a function that is marked with `async_execution`."""

    def __init__(self, future: object) -> None:
        if not isinstance(future, torch._C.Future):
            raise RuntimeError(
                "Functions decorated with @rpc.async_function must return a torch.futures.Future "
                f"object, and this one returned a {type(future).__name__}"
            )
        self.future = future


def run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = function(*args, **kwargs) if kwargs else function(*args)
    return Later(result) if hasattr(function, "_wrapped_async_rpc_function") else result


def to_data(value: object, has_edges: bool) -> _native.Data:
    exported: dict[int, _native.Tensor] = {}

    def export(tensor: object) -> _native.Tensor | None:
        if isinstance(tensor, torch.Tensor) and id(tensor) not in exported:
            root = sweep.root(tensor) if has_edges and tensor.requires_grad else None
            exported[id(tensor)] = tensors.export(tensor, root=root)
        return exported.get(id(tensor))

    return _native.Data(value, export)


def from_data(data: _native.Data) -> Any:
    received: dict[int, torch.Tensor] = {}

    def receive(arrived: _native.Tensor) -> torch.Tensor:
        if arrived.id not in received:
            received[arrived.id] = sweep.receive(arrived)
        return received[arrived.id]

    return data.value(receive)


def _run_pickled(request: pickling.Payload) -> Any:
    try:
        function, args, kwargs = requests.unpack(request)
    except (AttributeError, ImportError) as error:
        raise RuntimeError(
            f"{error}. The RPC pickler does not serialize code: a function or a class is sent by "
            "its name, so the callee must have it too."
        ) from error
    return run(function, args, kwargs)


def _run_named(request: tuple[str, _native.Data]) -> Any:
    return named[request[0]](from_data(request[1]))


def _reply(responder: _native.Responder, value: Any, has_edges: bool) -> None:
    responder.reply(pickling.pack(value, has_edges))


def _keep(responder: _native.Responder, value: Any, _: bool) -> None:
    responder.reply(value)


def _reply_with_data(responder: _native.Responder, value: Any, has_edges: bool) -> None:
    if type(value) is Raised:
        responder.fail(f"{value.summary}\n{value.note}")
    else:
        responder.reply(to_data(value, has_edges))


class Server:
    def __init__(self, name: str) -> None:
        self._name = name
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting_loop = threading.Lock()

    def call(self, request: Any, context: Any, responder: _native.Responder) -> None:
        self._serve(_run_pickled, request, context, responder, _reply)

    def create(self, request: Any, context: Any, responder: _native.Responder) -> None:
        self._serve(_run_pickled, request, context, responder, _keep)

    def named(self, request: Any, context: Any, responder: _native.Responder) -> None:
        self._serve(_run_named, request, context, responder, _reply_with_data)

    def _serve(
        self,
        start: Callable[[Any], Any],
        request: Any,
        context: _native.Context | None,
        responder: _native.Responder,
        respond: Respond,
    ) -> None:
        if agent.running is None:
            with agent.starting:
                pass
        try:
            if context is None:
                result = start(request)
            else:
                token = contexts.current.set(context)
                try:
                    with saved.tracking(context):
                        result = start(request)
                finally:
                    contexts.current.reset(token)
            if type(result) is Later:
                result.future.add_done_callback(
                    lambda future: self._finish(future.value, context, responder, respond)
                )
            elif type(result) is CoroutineType:
                self._start_task(self._await(result, context, responder, respond))
            else:
                respond(responder, result, context is not None)
        except BaseException as error:
            self._fail(error, responder, respond)

    def _finish(
        self,
        outcome: Callable[[], Any],
        context: _native.Context | None,
        responder: _native.Responder,
        respond: Respond,
    ) -> None:
        try:
            respond(responder, outcome(), context is not None)
        except Exception as error:
            self._fail(error, responder, respond)

    async def _await(
        self,
        coroutine: Coroutine[Any, Any, Any],
        context: _native.Context | None,
        responder: _native.Responder,
        respond: Respond,
    ) -> None:
        contexts.current.set(context)
        try:
            with saved.tracking(context):
                respond(responder, await coroutine, context is not None)
        except BaseException as error:
            self._fail(error, responder, respond)

    def _fail(self, error: BaseException, responder: _native.Responder, respond: Respond) -> None:
        raised = Raised(error, self._name)
        # Nobody may be waiting for the result. A worker that has stopped fails its handlers itself.
        if agent.running is not None:
            _log.error("%s", raised.note.rstrip())
        respond(responder, raised, False)

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        import asyncio

        with self._starting_loop:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                run_loop = threading.Thread(target=self._run_loop, name=LOOP_THREAD, daemon=True)
                run_loop.start()
        asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _run_loop(self) -> None:
        import asyncio

        loop = self._loop
        assert loop is not None
        # Leaving it cancels the handlers that still run.
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()

    def stop(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
