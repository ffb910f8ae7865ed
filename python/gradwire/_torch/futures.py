"""torch's futures, with waits that Ctrl-C can end and that give up their place in the pool."""

import contextlib
import logging
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

import torch

from .. import _native
from . import contexts, errors, saved

T = TypeVar("T")
S = TypeVar("S")

_log = logging.getLogger("gradwire")
_TorchFuture: Any = torch._C.Future


_AUTOCAST_DEVICES = "cpu", "cuda"

# Inference mode, grad mode, and for each device the type that it autocasts to.
_Modes = tuple[bool, bool, list[torch.dtype | None]]


def _modes() -> _Modes:
    casts = [
        torch.get_autocast_dtype(it) if torch.is_autocast_enabled(it) else None
        for it in _AUTOCAST_DEVICES
    ]
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), casts


def _in_modes(modes: _Modes) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    if modes != (present := _modes()):
        stack.enter_context(torch.inference_mode(modes[0]))
        stack.enter_context(torch.set_grad_enabled(modes[1]))
        for device, wanted, now in zip(_AUTOCAST_DEVICES, modes[2], present[2], strict=True):
            if wanted != now:
                stack.enter_context(torch.autocast(device, wanted, enabled=wanted is not None))
    return stack


class Future(torch.futures.Future[T], Generic[T]):
    """A `torch.futures.Future` that can also be awaited."""

    # The value and the exception. torch's side is given them too, for code that sees only that.
    _outcome: tuple[Any, Exception | None] | None = None
    _reply: _native.Reply | None = None
    _decode: Callable[[Any], T] | None = None

    def __init__(self) -> None:
        _TorchFuture.__init__(self, [])
        self._finished = _native.Latch()
        self._callbacks: list[Callable[[Future[T]], object]] = []

    def _settle(self, reply: Any, error: Exception | None) -> None:
        """Is called by `_reply` with the outcome of the call."""
        decode, self._decode, value = self._decode, None, None
        try:
            if error is None and decode is not None:
                value = decode(reply)
        except Exception as raised:
            error = raised
        except BaseException:
            error = RuntimeError("the reply was lost: reading it was interrupted")
            raise
        finally:
            if self._outcome is None:
                self._finish(value, error)

    def _finish(self, value: Any, error: Exception | None) -> None:
        if self._outcome is not None:
            raise RuntimeError("Future can only be marked completed once")
        self._outcome = value, error
        self._finished.set()
        if error is None:
            _TorchFuture.set_result(self, value)
        else:
            # The collector cannot see what torch holds, and a traceback leads back here.
            super().set_exception(errors.twin(error))  # type: ignore[arg-type]
        if self._callbacks:
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback(self)
            except Exception:
                _log.exception("a future's callback failed")

    def set_result(self, result: T) -> None:
        self._finish(result, None)

    def set_exception(self, result: Any) -> None:
        if not isinstance(result, Exception):
            raise TypeError(f"{result!r} is not an Exception")
        self._finish(None, result)

    def done(self) -> bool:
        if self._outcome is None and self._reply is not None:
            self._reply.poll()
        return self._outcome is not None

    def wait(self) -> T:
        if self._outcome is None:
            if self._reply is not None:
                self._reply.wait()
            if self._outcome is None:
                self._finished.wait()
        return self.value()

    def value(self) -> T:
        if self._outcome is None and not self.done():
            raise RuntimeError("this future has no value yet: call `wait`")
        value: T
        value, error = self._outcome  # type: ignore[misc]
        if error is not None:
            raise error
        return value

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        """`callback` runs in the gradient context and the modes of this code, as `no_grad`."""
        if not callable(callback):
            raise TypeError(f"incompatible function arguments: {callback!r} is not callable")
        context, modes = contexts.current.get(), _modes()

        def in_context(future: Future[T]) -> None:
            token = contexts.current.set(context)
            try:
                with saved.tracking(context), _in_modes(modes):
                    callback(future)
            finally:
                contexts.current.reset(token)

        self._callbacks.append(in_context)
        if self._outcome is not None:
            self._run_callbacks()
        elif self._reply is not None:
            self._reply.hurry()

    def then(self, callback: Callable[[Any], S]) -> "Future[S]":
        """As in torch, what `callback` raises reaches the new future inside a `RuntimeError`."""
        if not callable(callback):
            raise TypeError(f"incompatible function arguments: {callback!r} is not callable")
        chained: Future[S] = Future()

        def run(future: Future[T]) -> None:
            try:
                value = callback(future)
            except BaseException as cause:
                error = RuntimeError(f"a future's callback raised {type(cause).__name__}: {cause}")
                error.__cause__ = cause
                chained._finish(None, error)
                if isinstance(cause, KeyboardInterrupt):
                    raise
            else:
                chained._finish(value, None)

        self.add_done_callback(run)
        return chained

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task ends only the wait."""
        import asyncio

        if not self.done():
            loop = asyncio.get_running_loop()
            finished = asyncio.Event()

            def wake(_: Future[T]) -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(finished.set)

            self.add_done_callback(wake)
            yield from finished.wait().__await__()
        return self.value()


_torch_collect_all = torch._C._collect_all


def _collect_all(futures: Iterable[Any]) -> Any:
    """What `torch.futures.collect_all` and `wait_all` are built on, now for our futures too."""
    futures = list(futures)
    if not any(isinstance(future, Future) for future in futures):
        return _torch_collect_all(futures)
    collected: Future[list[Any]] = Future()
    lock, left = threading.Lock(), len(futures)

    def on_done(future: Any) -> None:
        nonlocal left
        error = None
        try:
            future.value()
        except Exception as failure:
            error = failure
        with lock:
            is_last = left == 1 or (left > 0 and error is not None)
            left = 0 if is_last else left - 1
        if is_last:
            collected._finish(futures, error)

    for future in futures:
        future.add_done_callback(on_done)
    return collected


torch._C._collect_all = _collect_all
