"""The operations, under the names and with the arguments that they have in `torch.distributed`."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._group import ProcessGroup, or_everyone
from ._running import Operation, Work, prepare, run


class ReduceOp(enum.Enum):
    """How the members' elements are combined. torch's own of these names will do too."""

    #: Integers wrap around.
    SUM = enum.auto()
    #: For integers it is rounded towards zero.
    AVG = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()


def all_reduce(
    tensor: Tensor,
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Replaces each element with its reduction over all members. All get the same bits."""
    return run(or_everyone(group), async_op, lambda: prepare("all_reduce", tensor, op=op))


def broadcast(
    tensor: Tensor, src: int, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Copies the `tensor` of the worker with the rank `src` into every member's."""
    members = or_everyone(group)
    return run(members, async_op, lambda: prepare("broadcast", tensor, root=_index(src, members)))


def reduce_scatter_single(
    output: Tensor,
    input: Tensor,
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Reduces `input`, which has an equal part for each member, into this one's `output`."""
    members = or_everyone(group)
    return run(members, async_op, lambda: prepare("reduce_scatter", output, input, op=op))


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """`reduce_scatter_single` from a tensor for each member."""
    members = or_everyone(group)

    def operation() -> Operation:
        return prepare("reduce_scatter", output, _one_each(input_list, members), op=op)

    return run(members, async_op, operation)


def all_gather_single(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Fills `output_tensor` with every member's `input_tensor`, in the order of their ranks."""
    members = or_everyone(group)
    return run(members, async_op, lambda: prepare("all_gather", output_tensor, input_tensor))


def all_gather(
    tensor_list: Sequence[Tensor],
    tensor: Tensor,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """`all_gather_single` into a tensor for each member."""
    members = or_everyone(group)

    def operation() -> Operation:
        return prepare("all_gather", _one_each(tensor_list, members), tensor)

    return run(members, async_op, operation)


def all_to_all_single(
    output: Tensor, input: Tensor, *, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Gives each member its equal part of `input`, and fills `output` with those for this one."""
    return run(or_everyone(group), async_op, lambda: prepare("all_to_all", output, input))


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all_single` with a tensor from each member, and one for each."""
    members = or_everyone(group)

    def operation() -> Operation:
        outputs = _one_each(output_tensor_list, members)
        return prepare("all_to_all", outputs, _one_each(input_tensor_list, members))

    return run(members, async_op, operation)


def barrier(group: ProcessGroup | None = None, async_op: bool = False) -> Work | None:
    """Waits until every member has called it. It is an `all_reduce` of one byte."""
    return all_reduce(
        torch.zeros(1, dtype=torch.uint8, device="cpu"), ReduceOp.MAX, group, async_op
    )


# Their names in earlier releases of torch.
all_gather_into_tensor = all_gather_single
reduce_scatter_tensor = reduce_scatter_single


def _index(rank: int, group: ProcessGroup) -> int:
    if rank not in group.ranks:
        raise ValueError(f"`src` is {rank!r}, which is not a rank of {group}")
    return group.ranks.index(rank)


def _one_each(tensors: Sequence[Tensor], group: ProcessGroup) -> Sequence[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"this takes a list of tensors, and a {type(tensors).__name__} is none")
    if len(tensors) != group.size():
        raise ValueError(f"a list has {len(tensors)} tensors, and needs one for each of {group}")
    return tensors
