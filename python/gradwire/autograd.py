"""One backward pass through calls to other workers, as in `torch.distributed.autograd`."""

from torch import Tensor

from . import _native
from ._torch import agent, contexts, saved
from ._torch.contexts import backward

__all__ = ["backward", "context", "get_gradients", "is_available"]


def is_available() -> bool:
    return True


class context:
    """`with context() as context_id:` records the calls in its block, and holds their gradients.

    The context closes, on every worker that it reached, when the block ends or this worker dies.
    """

    def __enter__(self) -> int:
        self.autograd_context = _new_context()
        self._tracking = saved.tracking(self.autograd_context)
        self._tracking.__enter__()
        return self.autograd_context._context_id()

    def __exit__(self, *_: object) -> None:
        self._tracking.__exit__(None, None, None)
        _release_context(self.autograd_context._context_id())


def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """Each parameter of this worker that has a gradient in the context, with that gradient."""
    return dict(contexts.find(context_id).gradients())


class DistAutogradContext:
    def __init__(self, native: _native.Context) -> None:
        self._native, self._id = native, native.id

    def _context_id(self) -> int:
        return self._id

    def _known_worker_ids(self) -> set[int]:
        return set(self._native.callees())


# Those that this worker has opened, each of which closes when it is taken out.
_opened: dict[int, _native.Context] = {}


def _new_context() -> DistAutogradContext:
    opened = DistAutogradContext(contexts.begin())
    _opened[opened._id] = opened._native
    return opened


def _release_context(context_id: int) -> None:
    if (opened := _opened.pop(context_id, None)) is None:
        raise RuntimeError(f"this worker has opened no context with the id {context_id}")
    opened.close()
    if contexts.current.get() is opened:
        contexts.current.set(None)


def _retrieve_context(context_id: int) -> DistAutogradContext:
    return DistAutogradContext(contexts.find(context_id))


def _current_context() -> DistAutogradContext:
    if (current := contexts.current.get()) is None:
        raise RuntimeError("this code is in no gradient context: open one with `context()`")
    return DistAutogradContext(current)


def _is_valid_context(context_id: int) -> None:
    contexts.find(context_id)


def _get_debug_info() -> dict[str, str]:
    counts = agent.current().worker.counts()
    return {
        "num_autograd_contexts": str(counts["gradient_contexts"]),
        "num_current_backward_passes": str(counts["backward_passes"]),
    }
