"""All-reduce and the other collective operations, as in `torch.distributed`, after `rpc.init_rpc`.

Every member of a group must call the same operations in the same order. Each writes its output in
place, and records no gradient: `functional` has forms that do. Without a `group`, an operation is
among all members of the view at the time of its call.

Members that disagree on the operation, the type or the size all get an `RpcError` that says how. A
member's death, timeout or Ctrl-C fails the operation on the others too. A failure towards the end
may find some members done already, and leaves the others' outputs partly written.
"""

from . import functional
from ._group import ProcessGroup, get_rank, get_world_size, new_group
from ._operations import (
    ReduceOp,
    all_gather,
    all_gather_into_tensor,
    all_gather_single,
    all_reduce,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_tensor,
)
from ._running import Work

__all__ = [
    "ProcessGroup",
    "ReduceOp",
    "Work",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "functional",
    "get_rank",
    "get_world_size",
    "new_group",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
]
