"""Lets an optimizer step while other trainers' graphs still need the weights as they were.

torch refuses a backward pass through a weight that has changed since the forward pass. So on a
worker with optimizers, graphs in a context save tensors through the hooks here, and a step first
gives a copy to each that has saved one of its weights. Hooks turn torch's check of versions off,
so they make that check themselves.

torch also fails an operation if the version of its input moves while a hook packs it. So a step
moves versions only at its end, and only if no other thread can be packing just then.

`_steps` is taken before `_entering`.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.autograd.graph import increment_version, saved_tensors_hooks


class _Saved:
    __slots__ = ("__weakref__", "state")

    def __init__(self, tensor: Tensor) -> None:
        self.hold(tensor.detach())

    def hold(self, tensor: Tensor) -> None:
        self.state = tensor, tensor._version


_steps = threading.RLock()
_entering = threading.Lock()
_tracking_threads: list[int] = []
# By the id of the parameter.
_saved_of: dict[int, weakref.WeakSet[_Saved]] = {}


def _pack(tensor: Tensor) -> _Saved:
    base = tensor._base
    if (others := _saved_of.get(id(tensor if base is None else base))) is None:
        return _Saved(tensor)
    with _steps:
        others.add(saved := _Saved(tensor))
    return saved


def _unpack(saved: _Saved) -> Tensor:
    tensor, version = saved.state
    # A step may have swapped the copy in, and changed the weight, since that was read.
    if tensor._version != version and (tensor := saved.state[0])._version != saved.state[1]:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {[*tensor.shape]} is at version {tensor._version}, and "
            f"was saved at version {version}"
        )
    return tensor


_HOOKS = saved_tensors_hooks(_pack, _unpack)
_NOTHING = contextlib.nullcontext()
_VERSIONING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)


class _Tracking:
    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        with _entering:
            _tracking_threads.append(self._thread)
        _HOOKS.__enter__()

    def __exit__(self, *_: object) -> None:
        _HOOKS.__exit__()
        _tracking_threads.remove(self._thread)


def tracking(context: object | None) -> AbstractContextManager[None]:
    """To be put around code that runs in `context`."""
    return _Tracking() if _saved_of and context is not None else _NOTHING


def protect(parameters: Iterable[Tensor]) -> None:
    """Has graphs keep their own view of `parameters` from now on."""
    with _steps:
        for parameter in parameters:
            if id(parameter) not in _saved_of:
                _saved_of[id(parameter)] = weakref.WeakSet()
                weakref.finalize(parameter, _saved_of.pop, id(parameter), None).atexit = False


@contextlib.contextmanager
def updating(parameters: Iterable[Tensor]) -> Iterator[None]:
    """To be put around a change of `parameters` in place. Such changes exclude each other."""
    parameters = [*parameters]
    with _steps:
        for parameter in parameters:
            if all_saved := _saved_of.get(id(parameter)):
                _give_copies([*all_saved])
                all_saved.clear()
        try:
            with torch._C._ExcludeDispatchKeyGuard(_VERSIONING) if parameters else _NOTHING:
                yield
        finally:
            # Graphs that got no copy are to fail, as they do in torch.
            with _entering:
                is_alone = set(_tracking_threads) <= {threading.get_ident()}
                for parameter in parameters:
                    if is_alone or id(parameter) not in _saved_of:
                        increment_version(parameter)


def _give_copies(all_saved: list[_Saved]) -> None:
    copies: dict[object, Tensor] = {}
    for saved in all_saved:
        tensor, version = saved.state
        # One that the program has changed is to fail still.
        if tensor._version == version:
            view: object = id(tensor)
            if not tensor.is_sparse:
                view = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
            if view not in copies:
                copies[view] = tensor.clone()
            saved.hold(copies[view])


def _after_fork() -> None:
    global _steps, _entering
    _steps, _entering = threading.RLock(), threading.Lock()
    _tracking_threads[:] = [it for it in _tracking_threads if it == threading.get_ident()]


os.register_at_fork(after_in_child=_after_fork)
