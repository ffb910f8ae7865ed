"""The collective operations as functions that give new tensors, and carry gradients.

The gradients are those of the sum of all members' losses. If any member's input needs a gradient,
so do all the results. Every member must then run a backward pass through its result, and all must
reach their operations in the same order, as they do if they run the same code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _operations
from ._group import ProcessGroup, or_everyone
from ._operations import ReduceOp
from ._running import Operation, prepare, reduction_of, run

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]

# Takes the output's gradient, the group to exchange it in, and what was saved.
_Backward = Callable[..., Tensor]


def all_reduce(tensor: Tensor, op: Any = ReduceOp.SUM, group: ProcessGroup | None = None) -> Tensor:
    """The reduction of all members' tensors. Those that reach a MIN or MAX share its gradient."""

    def forward(tensor: Tensor, group: ProcessGroup) -> Tensor:
        output = tensor.new_empty(tensor.shape)
        run(group, False, lambda: prepare("all_reduce", output, tensor, op=op))
        return output

    def spread(tensor: Tensor, group: ProcessGroup) -> Tensor:
        return tensor

    def backward(gradient: Tensor, group: ProcessGroup, *saved: Tensor) -> Tensor:
        return _share(all_reduce(gradient, group=group), op, group, saved, spread)

    return _apply(tensor, group, forward, backward, op)


def broadcast(tensor: Tensor, src: int, group: ProcessGroup | None = None) -> Tensor:
    """The tensor of the worker with the rank `src`. The others' give only a shape and type."""

    def forward(tensor: Tensor, group: ProcessGroup) -> Tensor:
        _operations.broadcast(output := tensor.clone(), src, group)
        return output

    def backward(gradient: Tensor, group: ProcessGroup) -> Tensor:
        is_source = torch.tensor(group.ranks[group.rank()] == src, device=gradient.device)
        return all_reduce(gradient, group=group).where(is_source, 0)

    return _apply(tensor, group, forward, backward)


def reduce_scatter(
    tensor: Tensor, op: Any = ReduceOp.SUM, dim: int = 0, group: ProcessGroup | None = None
) -> Tensor:
    """This member's part of the reduction, which is cut into equal parts along `dim`."""

    def forward(tensor: Tensor, group: ProcessGroup) -> Tensor:
        return _along("reduce_scatter", tensor, dim, group, op)

    def spread(tensor: Tensor, group: ProcessGroup) -> Tensor:
        return all_gather(tensor, dim, group)

    def backward(gradient: Tensor, group: ProcessGroup, *saved: Tensor) -> Tensor:
        return _share(spread(gradient, group), op, group, saved, spread)

    return _apply(tensor, group, forward, backward, op)


def all_gather(tensor: Tensor, dim: int = 0, group: ProcessGroup | None = None) -> Tensor:
    """All members' tensors, joined along `dim` in the order of their ranks."""
    return _apply(
        tensor,
        group,
        lambda tensor, group: _along("all_gather", tensor, dim, group),
        lambda gradient, group: reduce_scatter(gradient, dim=dim, group=group),
    )


def all_to_all(tensor: Tensor, dim: int = 0, group: ProcessGroup | None = None) -> Tensor:
    """Gives each member its equal part along `dim`, and joins those that come for this one."""
    return _apply(
        tensor,
        group,
        lambda tensor, group: _along("all_to_all", tensor, dim, group),
        lambda gradient, group: all_to_all(gradient, dim, group),
    )


def _along(name: str, tensor: Tensor, dim: int, group: ProcessGroup, op: Any = None) -> Tensor:
    outputs = []

    def operation() -> Operation:
        shape, members = [*tensor.shape], group.size()
        if name != "all_gather" and tensor.size(dim) % members:
            raise ValueError(f"{name} cannot cut dimension {dim} of {shape} into {members} parts")
        lengths = {
            "all_gather": tensor.size(dim) * members,
            "reduce_scatter": shape[dim] // members,
        }
        shape[dim] = lengths.get(name, shape[dim])
        outputs.append(output := tensor.new_empty(shape))
        return prepare(name, output.movedim(dim, 0), tensor.movedim(dim, 0), op=op)

    run(group, False, operation)
    return outputs[0]


def _share(
    total: Tensor,
    op: Any,
    group: ProcessGroup,
    saved: tuple[Tensor, ...],
    spread: Callable[[Tensor, ProcessGroup], Tensor],
) -> Tensor:
    """This member's share of the `total` gradient. `spread` gives an output the input's shape."""
    if not saved:
        return total / group.size() if reduction_of(op) == "AVG" else total
    own, extreme = (it.detach() for it in saved)
    reaches = ((own == spread(extreme, group)) | own.isnan()).int()
    return total * reaches / all_reduce(reaches, group=group)


def _apply(
    tensor: Tensor,
    group: ProcessGroup | None,
    forward: Callable[[Tensor, ProcessGroup], Tensor],
    backward: _Backward,
    op: Any = None,
) -> Tensor:
    members = or_everyone(group)
    if not isinstance(tensor, Tensor):
        members._communicator.give_up()
        raise TypeError(f"a collective takes tensors, and a {type(tensor).__name__} is none")
    if torch.is_grad_enabled() and (tensor.is_floating_point() or tensor.is_complex()):
        is_needed = torch.tensor(tensor.requires_grad, device="cpu")
        _operations.all_reduce(is_needed, ReduceOp.MAX, members)
        if is_needed:
            tensor = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
            saves = reduction_of(op) in ("MIN", "MAX")
            output: Tensor = _Collective.apply(tensor, members, forward, backward, saves)
            return output
    return forward(tensor.detach(), members)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tensor: Tensor,
        group: ProcessGroup,
        forward: Callable[[Tensor, ProcessGroup], Tensor],
        backward: _Backward,
        saves: bool,
    ) -> Tensor:
        output = forward(tensor.detach(), group)
        ctx.group, ctx.differentiate = group._for_gradient(), backward
        if saves:
            ctx.save_for_backward(tensor, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return ctx.differentiate(gradient, ctx.group, *ctx.saved_tensors), None, None, None, None
