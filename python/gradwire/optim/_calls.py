"""Running one function on several owners at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from gradwire import rpc

T = TypeVar("T")

# None is this process, which then need not belong to a group.
Owner: TypeAlias = "rpc.WorkerInfo | None"

DEFAULT_TIMEOUT = -1.0


def owner_of(reference: rpc.RRef[Any]) -> Owner:
    return None if reference.is_owner() else reference.owner()


def call_all(
    function: Callable[..., T],
    calls: Sequence[tuple[Owner, tuple[Any, ...]]],
    timeout: float = DEFAULT_TIMEOUT,
) -> list[T]:
    """Runs `function(*args)` for each `(owner, args)`, waits for all, raises the first error."""
    if not calls:
        return []
    # This thread would only wait, so it makes one call itself: the local one, if there is one.
    own = next((i for i, (owner, _) in enumerate(calls) if owner is None), len(calls) - 1)
    futures = {}
    results: dict[int, T] = {}
    errors: dict[int, Exception] = {}
    for i in (*range(own), *range(own + 1, len(calls)), own):
        owner, args = calls[i]
        try:
            if owner is None:
                results[i] = function(*args)
            elif i == own:
                results[i] = rpc.rpc_sync(owner, function, args, timeout=timeout)
            else:
                futures[i] = rpc.rpc_async(owner, function, args, timeout=timeout)
        except Exception as error:
            errors[i] = error
    for i, future in futures.items():
        try:
            results[i] = future.wait()
        except Exception as error:
            errors[i] = error
    if errors:
        try:
            raise errors[min(errors)]
        finally:
            errors.clear()  # The traceback holds this frame, so they would form a cycle.
    return [results[i] for i in range(len(calls))]
