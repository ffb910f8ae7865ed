"""Streams of items that one worker produces and another reads."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, Self, TypeVar

from .. import _native
from . import agent, pickling
from .errors import Raised

T = TypeVar("T")


class Stream(Generic[T]):
    """The items of `iterable`, as a value that can go anywhere inside arguments and results.

    Whoever gets it reads it with `for` or `async for`, and may hand the rest on. From the first
    read `iterable` runs on a thread of its own, and its exception is raised after the items before
    it. Closing or dropping the stream stops it, and so does the reader's death.

    Args:
        iterable: A generator, a `DataLoader`, a list or the like.
        window: How many items it may be ahead of the reader. They are limited to 16 MiB too.
        timeout: How many seconds a read may wait before it raises `TimeoutError`, or 0 for no
            limit. No item is lost by that. The reader can change the attribute of this name.
    """

    def __init__(self, iterable: Iterable[T], *, window: int = 16, timeout: float = 0) -> None:
        if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
            raise TypeError(
                f"a Stream is made from an iterable, and a {type(iterable).__name__} is none"
            )
        if window < 1:
            raise ValueError(f"`window` cannot be {window}: it must hold an item at least")
        if not timeout >= 0:
            raise ValueError(f"`timeout` cannot be {timeout}")
        self.timeout, self._agent = timeout, agent.current()
        self._producer = self._agent.info.name
        self._stream = self._agent.worker.stream(_payloads(iterable, self._producer), window)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            payload = self._agent.worker.next_item(self._stream, self.timeout)
        except TimeoutError:
            raise self._late() from None
        if payload is None:
            raise StopIteration
        return self._unpack(payload)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        import asyncio

        try:
            async with asyncio.timeout(self.timeout or None):
                payload = await _next_payload(self._stream)
        except TimeoutError:
            raise self._late() from None
        if payload is None:
            raise StopAsyncIteration
        return self._unpack(payload)

    def close(self) -> None:
        """Stops the producer, once it has finished the item that it is making. No more are read."""
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _late(self) -> TimeoutError:
        return TimeoutError(
            f"the stream from {self._producer!r} gave no item within {self.timeout} seconds"
        )

    def _unpack(self, payload: pickling.Payload) -> T:
        item: T = pickling.unpack(payload, self._producer)
        if not isinstance(item, Raised):
            return item
        self.close()
        raise item.exception()

    def __reduce__(self) -> tuple[Callable[..., "Stream[Any]"], tuple[int, str, float]]:
        if not pickling.is_in_call():
            raise RuntimeError("a Stream can only be pickled as part of a call, which moves it")
        return _arrived, (pickling.attach_reference(self._stream), self._producer, self.timeout)

    def __repr__(self) -> str:
        return f"Stream(from {self._producer!r})"


def _arrived(index: int, producer: str, timeout: float) -> Stream[Any]:
    stream: Stream[Any] = object.__new__(Stream)
    stream._stream, stream._agent = pickling.arrived_reference(index), agent.current()
    stream._producer, stream.timeout = producer, timeout
    return stream


def _payloads(iterable: Iterable[Any], worker: str) -> Generator[pickling.Payload, None, None]:
    try:
        with contextlib.ExitStack() as cleanup:
            if isinstance(items := iter(iterable), Generator):
                cleanup.callback(items.close)
            for item in items:
                yield pickling.pack(item, has_edges=False)
        return
    except GeneratorExit:
        raise
    except BaseException as error:
        raised = Raised(error, worker)
    yield pickling.pack(raised, has_edges=False)


async def _next_payload(stream: _native.Stream) -> pickling.Payload | None:
    import asyncio

    with contextlib.suppress(BlockingIOError):
        return stream.poll()
    loop = asyncio.get_running_loop()
    while True:
        watch, changed = stream.watch(), asyncio.Event()
        with contextlib.suppress(BlockingIOError):
            return stream.poll()
        loop.add_reader(watch, changed.set)
        try:
            await changed.wait()
        finally:
            loop.remove_reader(watch)
