"""Which gradient context the running code is in."""

import os
from collections.abc import Sequence
from contextvars import ContextVar

from torch import Tensor

from .. import _native
from . import agent, replicas

#: A variable and not a thread's local, so that each asyncio task has its own.
current: ContextVar[_native.Context | None] = ContextVar("gradwire.context", default=None)

os.register_at_fork(after_in_child=lambda: current.set(None))


def begin() -> _native.Context:
    """Opens a context, and puts the running code in it."""
    if (outer := current.get()) is not None and outer.is_open:
        raise RuntimeError(
            f"Already have an autograd context id for this thread, {outer.id}: contexts do not nest"
        )
    current.set(context := agent.current().worker.open_context())
    return context


def find(context_id: int) -> _native.Context:
    if not isinstance(context_id, int):
        raise TypeError(f"incompatible function arguments: {context_id!r} is no context's id")
    worker = agent.current().worker
    if not 0 <= context_id < 2**128 or (context := worker.find_context(context_id)) is None:
        raise RuntimeError(
            f"Could not find autograd context with id: {context_id}. It has closed, or no call "
            "has brought it to this worker."
        )
    return context


def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Adds the gradients of the sum of the scalars `roots` to the context, on every worker.

    When it returns they have all arrived. Results that the roots do not depend on, and calls that
    failed, do no harm.
    """
    if not isinstance(roots, Sequence) or not all(isinstance(root, Tensor) for root in roots):
        raise TypeError("incompatible function arguments: `roots` must be a list of tensors")
    context = find(context_id)
    if not roots:
        raise RuntimeError("No tensors provided for gradient computation: `roots` is empty")
    for index, root in enumerate(roots):
        if not root.requires_grad:
            raise RuntimeError(f"requires_grad not set on root {index}: no parameter went into it")
        if root.numel() != 1:
            raise RuntimeError(f"root {index} is not a scalar, all roots need to be scalar")
        if root.is_leaf:
            raise RuntimeError(
                f"root {index} does not have a valid gradient function: it is a leaf"
            )
    # DDP's sweep waits for other workers, which may need this thread to pass their gradients on.
    context.backward(roots, retain_graph, not replicas.of_parameter)
