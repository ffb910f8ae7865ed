"""`DistributedDataParallel` in a context.

DDP reads and writes `.grad` from C++, and must see all its gradients in one run of torch's engine.
"""

import contextlib
import gc
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from .. import _native


class Replica:
    """The parameters of one DDP module."""

    def __init__(self, module: Module) -> None:
        self._parameters = [TensorWeakRef(parameter) for parameter in module.parameters()]
        self._lock = threading.Lock()
        of_parameter.update(dict.fromkeys(module.parameters(), self))

    @contextlib.contextmanager
    def lend_grads(self, sweep: _native.Sweep) -> Iterator[None]:
        """Makes `.grad` the context's for one sweep."""
        parameters = [it for weak in self._parameters if (it := weak()) is not None]
        with self._lock:
            own = [parameter.grad for parameter in parameters]
            try:
                # What passes under `no_sync` have left is to be reduced too.
                for parameter in parameters:
                    parameter.grad = sweep.take_gradient(parameter)
                yield
            finally:
                for parameter, grad in zip(parameters, own, strict=True):
                    if parameter.grad is not None:
                        # It may be a view of DDP's bucket.
                        sweep.deposit(parameter, parameter.grad.clone())
                    parameter.grad = grad


of_parameter = WeakIdKeyDictionary()


def among(parameters: Iterable[Tensor]) -> list[Replica]:
    """In one order for all sweeps, since each has a lock."""
    return sorted({it for parameter in parameters if (it := of_parameter.get(parameter))}, key=id)


@torch.nn.modules.module.register_module_module_registration_hook
def _on_new_child(parent: Module, _: str, child: Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None:
        Replica(child)


def _find_earlier() -> None:
    for candidate in gc.get_objects():
        if issubclass(type(candidate), DistributedDataParallel):
            Replica(candidate.module)


if torch.distributed.is_available() and torch.distributed.is_initialized():
    _find_earlier()
