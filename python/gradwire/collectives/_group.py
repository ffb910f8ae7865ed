"""The members of a sequence of operations."""

import operator
import weakref
from collections.abc import Iterable
from datetime import timedelta

from .. import _native
from .._torch import agent

#: As in torch. It need not be short, since a death is noticed without it.
DEFAULT_TIMEOUT_SECONDS = 1800.0
# Names for gradients come round after so many, since the worker keeps a counter for each.
_GRADIENT_SEQUENCES = 1024


class ProcessGroup:
    """Some members of one view, from `new_group`. Its operations fail once the view has ended."""

    def __init__(
        self, view: _native.Communicator, ranks: list[int], own: int, name: str, timeout: float
    ) -> None:
        self._view, self._ranks, self._own = view, ranks, own
        self._name, self._timeout, self._gradients = name, timeout, 0
        self._joined = view.among(ranks, name, timeout) if own in ranks else None

    @property
    def ranks(self) -> list[int]:
        """Those of its members, in ascending order, which is the order of the parts of a tensor."""
        return self._ranks.copy()

    def rank(self) -> int:
        """This worker's index in `ranks`, or -1 if it is not a member."""
        return -1 if self._joined is None else self._ranks.index(self._own)

    def size(self) -> int:
        return len(self._ranks)

    @property
    def _communicator(self) -> _native.Communicator:
        if self._joined is None:
            raise ValueError(f"rank {self._own} is not a member of {self}")
        return self._joined

    def _for_gradient(self) -> "ProcessGroup":
        """Passes that take two operations in different orders must not mix their gradients up."""
        self._gradients = (self._gradients + 1) % _GRADIENT_SEQUENCES
        name = f"{self._name}\0gradient {self._gradients}"
        return ProcessGroup(self._view, self._ranks, self._own, name, self._timeout)

    def __repr__(self) -> str:
        return f"ProcessGroup(ranks={self._ranks})"


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: float | timedelta | None = None,
    *,
    name: str = "",
) -> ProcessGroup:
    """Those members of the current view that have the `ranks`, or all. The others need not call it.

    Args:
        ranks: In any order.
        timeout: The seconds that each operation may take, or 0 for no limit. The default is 1800.
        name: Groups with the same ranks and name share one sequence of operations, so give each
            thread a name of its own.
    """
    if timeout is None:
        timeout = DEFAULT_TIMEOUT_SECONDS
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not seconds >= 0:
        raise ValueError(f"`timeout` cannot be {timeout}")
    running = agent.current()
    view = _native.Communicator(running.worker)
    present = view.ranks()
    chosen = present if ranks is None else sorted(map(operator.index, ranks))
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"a group needs some ranks, each once, and cannot have {chosen}")
    if absent := sorted(set(chosen).difference(present)):
        raise ValueError(f"the view has no members with the ranks {absent}")
    return ProcessGroup(view, chosen, running.info.id, name, seconds)


_everyone: weakref.WeakKeyDictionary[agent.Agent, ProcessGroup] = weakref.WeakKeyDictionary()


def or_everyone(group: ProcessGroup | None) -> ProcessGroup:
    if isinstance(group, ProcessGroup):
        return group
    if group is not None:
        raise TypeError(f"`group` comes from gradwire's `new_group`, and cannot be {group!r}")
    running = agent.current()
    everyone = _everyone.get(running)
    if everyone is None or not everyone._view.is_current():
        everyone = _everyone[running] = new_group()
    return everyone


def get_rank(group: ProcessGroup | None = None) -> int:
    """This worker's index among the members. If a lower rank is away, that is not its own rank."""
    return or_everyone(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    """How many members there are."""
    return or_everyone(group).size()
