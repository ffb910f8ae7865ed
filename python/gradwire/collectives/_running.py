"""One operation, from torch's tensors to the extension and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _native
from ._group import ProcessGroup

#: A tensor, or the parts of one.
Tensors = Tensor | Sequence[Tensor]

_ELEMENTS = {
    getattr(torch, name): name
    for name in (
        *("float32", "float64", "bfloat16", "float16"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
}


@dataclass(slots=True)
class Operation:
    """As the extension reads it. Its tensors are plain, and of the `element` type."""

    name: str
    reduction: str
    root: int
    element: str
    #: `None` if it is in place.
    input: Tensor | None
    output: Tensor
    #: Pairs of the program's tensor, and the stand-in whose values it is to get.
    staged: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def copy_back(self) -> None:
        while self.staged:
            own, stand_in = self.staged.pop()
            with torch.inference_mode(own.is_inference()):
                own.copy_(stand_in)


class Work:
    """An operation that is under way. Leave its tensors alone until `wait` has returned."""

    def __init__(self, work: _native.Work, operation: Operation) -> None:
        self._work, self._operation = work, operation

    def wait(self) -> bool:
        """Waits until the output is there, or raises. Ctrl-C ends only the wait."""
        self._work.wait()
        self._operation.copy_back()
        return True

    def is_completed(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._work.has_ended()


def run(group: ProcessGroup, async_op: bool, prepare: Callable[[], Operation]) -> Work | None:
    communicator = group._communicator
    try:
        operation = prepare()
    except BaseException:
        communicator.give_up()
        raise
    if async_op:
        return Work(communicator.start(operation), operation)
    communicator.run(operation)
    operation.copy_back()
    return None


def prepare(
    name: str, output: Tensors, input: Tensors | None = None, *, op: object = None, root: int = 0
) -> Operation:
    """A tensor is copied only if it is in parts, or is not plainly laid out on the CPU."""
    outputs, inputs = _parts(output), [] if input is None else _parts(input)
    dtype = outputs[0].dtype
    if others := {str(it.dtype) for it in (*outputs, *inputs) if it.dtype != dtype}:
        raise TypeError(f"{name} needs tensors of one type, and has {dtype} and {others.pop()}")
    reduction = _checked_reduction(op, dtype) if "reduce" in name else ""
    staged = []
    if len(outputs) == 1 and _is_plain(outputs[0]):
        increment_version(outputs[0])
        whole = outputs[0]
    else:
        for part in outputs:
            if any(
                size > 1 and not step for size, step in zip(part.shape, part.stride(), strict=True)
            ):
                raise ValueError(f"{name} cannot write to a tensor that has been expanded")
        whole, stand_ins = _joined(outputs, has_values=input is None)
        staged = list(zip(outputs, stand_ins, strict=True))
    source = None
    if inputs:
        is_plain = len(inputs) == 1 and _is_plain(inputs[0])
        source = _as_elements(inputs[0] if is_plain else _joined(inputs, has_values=True)[0])
    whole = _as_elements(whole)
    return Operation(name, reduction, root, _ELEMENTS[whole.dtype], source, whole, staged)


def _parts(tensors: Tensors) -> list[Tensor]:
    parts: Sequence[Any] = tensors if isinstance(tensors, list | tuple) else [tensors]
    for part in parts:
        if not isinstance(part, Tensor):
            raise TypeError(f"a collective takes tensors, and a {type(part).__name__} is none")
        if part.layout != torch.strided or part.is_nested or part.is_quantized or part.is_meta:
            raise TypeError("a collective takes dense tensors that have values")
    # These keep the storage, whatever the program then makes its own point at.
    return [part.detach() for part in parts]


def _is_plain(tensor: Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return tensor.is_cpu and tensor.is_contiguous() and not is_lazy


def _joined(parts: list[Tensor], has_values: bool) -> tuple[Tensor, list[Tensor]]:
    """A new flat tensor with room for all `parts`, and a view of it in the shape of each."""
    sizes = [part.numel() for part in parts]
    if len(set(sizes)) > 1:
        raise ValueError(f"the tensors of a list must be of one size, and have {sizes} elements")
    whole = torch.empty(sum(sizes), dtype=parts[0].dtype, device="cpu")
    views = [it.view(part.shape) for it, part in zip(whole.split(sizes), parts, strict=True)]
    if has_values:
        for view, part in zip(views, parts, strict=True):
            view.copy_(part)
    return whole, views


def _as_elements(tensor: Tensor) -> Tensor:
    if tensor.dtype in _ELEMENTS:
        return tensor
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor.view(torch.uint8)


def reduction_of(op: object) -> str:
    """The name of `op`, which may be one of torch's, or else no text."""
    return str(getattr(getattr(op, "op", op), "name", ""))


def _checked_reduction(op: object, dtype: torch.dtype) -> str:
    name = reduction_of(op)
    if name not in ("SUM", "AVG", "MIN", "MAX"):
        raise ValueError(f"`op` is SUM, AVG, MIN or MAX of `ReduceOp`, and cannot be {op!r}")
    is_order = name in ("MIN", "MAX")
    if not (dtype in _ELEMENTS or (dtype == torch.bool if is_order else dtype.is_complex)):
        raise TypeError(f"tensors of {dtype} have no {name}")
    return name
