"""What a program holds."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .. import _native
from .._torch import agent
from .._torch.agent import WorkerInfo
from ._state import Forward, State, Stateful


class Replica:
    """One of several copies of `module` that train together, in this worker's group.

    Each step works through all shards of one global batch, however many replicas there are, and
    leaves them all with the same bits. In an elastic group they go on whoever dies.

    Making one meets the others. The founders of a group all take the state of one of them, and a
    later worker that of a live replica, so look at `steps` for where to go on.

    Args:
        module: Its parameters and persistent buffers are kept equal.
        optimizer: One or several. Each step calls their `step`.
        stateful: Objects with a `state_dict` that a newcomer needs too, such as a scheduler.
        progress: Any value that can be pickled. A newcomer copies the attribute of this name.
        before_update: Is called when `.grad` holds the batch's gradients, as to clip them.
        resuming_after: How many steps this replica's state has had, if it is from a checkpoint.
        name: Keeps these replicas apart from those of another model in the same group.
        ranks: Those of the replicas, if the group has other members too.
        timeout: Seconds to wait for a replica that lives but does not do its part, or 0 for ever.
    """

    #: How many steps the replicas have made, failed ones included. It is the number of the next.
    steps: int
    #: The replicas by rank, as this one last knew them. Have the first do what only one should.
    members: list[WorkerInfo]

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        stateful: Iterable[Stateful] = (),
        progress: Any = None,
        before_update: Callable[[], object] | None = None,
        resuming_after: int = 0,
        name: str = "",
        ranks: Iterable[int] | None = None,
        timeout: float = 1800,
    ) -> None:
        if (steps := resuming_after) < 0 or not timeout >= 0:
            raise ValueError(f"`resuming_after` and `timeout` cannot be {steps} and {timeout}")
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        for each in optimizers:
            _check_steps_alone(each)
        self._worker = agent.current().worker
        self._state = State(module, optimizers, list(stateful), before_update)
        self._state.progress = progress
        team = name, None if ranks is None else list(ranks)
        # The garbage collector cannot see what the extension holds, so that must close no cycle.
        state = weakref.proxy(self._state)
        described = self._state.described
        self._replica = _native.Replica(self._worker, state, described, team, steps, timeout)
        self._look()

    @property
    def progress(self) -> Any:
        """Change it as every other replica does, between the same two steps."""
        return self._state.progress

    @progress.setter
    def progress(self, value: Any) -> None:
        self._state.progress = value

    def step(self, shards: int, forward: Forward) -> float:
        """Updates the parameters from a batch of so many `shards`, and gives its mean loss.

        `forward(index)` gives a shard's mean loss, or that and its number of rows or tokens if
        shards differ. Any replica may be asked for any shard, so that must depend only on `steps`
        and the index. Do not call `backward`, `zero_grad` or the optimizer's `step`.

        If `forward` raises anywhere, or a loss is not finite, every replica raises an `RpcError` of
        the kind `"Failed"`. No weight changes, `steps` counts it, and the next may follow.
        After any other `RpcError`, or Ctrl-C, this replica has left the group.
        """
        if shards < 1:
            raise ValueError(f"a step cannot have {shards} shards")
        self._state.prepare()
        raised: list[Exception] = []

        def compute(shard: _native.Shard) -> float:
            try:
                return self._state.compute(forward, shard)
            except Exception as error:
                raised.append(error)
                raise
            except BaseException as interrupt:
                # It ends this replica alone, and the others do its shards.
                self._worker.abandon(f"its program was ended by {type(interrupt).__name__}")
                raise

        try:
            loss = self._replica.step(shards, compute)
        except _native.RpcError as error:
            self._look()
            raise error from (raised.pop() if raised else None)
        self._look()
        return loss

    def finish(self) -> None:
        """Waits until all replicas have made their last step, so that none leaves too soon.

        It raises if their parameters differ. Keep this object until `rpc.shutdown`: it tells
        latecomers that training has ended.
        """
        self._replica.finish()
        self._state.unhook()
        self._look()

    def digest(self) -> str:
        """A hash of the parameters and buffers."""
        return f"{self._state.digest():016x}"

    def _look(self) -> None:
        self.steps, members = self._replica.standing()
        self.members = [WorkerInfo._known(*member) for member in members]


def _check_steps_alone(optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer).__name__
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise TypeError(f"a replica needs an optimizer, and a {kind} is none")
    # A scheduler hides the signature of the object's own `step`.
    if (step := getattr(type(optimizer), "step", None)) is not None:
        try:
            inspect.signature(step).bind(optimizer)
        except TypeError:
            message = f"a replica cannot use {kind}, whose `step` needs an argument"
            raise TypeError(message) from None
