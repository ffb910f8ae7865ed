"""The one worker of this process, which torch's API assumes."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .options import DeviceMap, TensorPipeRpcBackendOptions

#: Whether torch's names are ours.
is_standing_in = False
is_exiting = False
#: Why there is no worker, if there is more to say than that none has been started.
absence = ""
running: "Agent | None" = None
#: Those of the latest worker, whose replies may be read after it has stopped.
device_maps: dict[str, DeviceMap] = {}
#: Held while a worker starts. Its first requests can come before it is `running`.
starting = threading.Lock()


class WorkerInfo:
    """A worker's name and its id, which is its rank."""

    __slots__ = ("_id", "_name")

    def __init__(self, name: str, id: int) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_:-]{1,127}", name):
            raise RuntimeError(
                "Worker name must match [A-Za-z0-9_:-]+, must be non-empty and shorter than 128 "
                f"characters, and {name[:200]!r} is not so"
            )
        self._name, self._id = name, id

    @classmethod
    def _known(cls, name: str, id: int) -> "WorkerInfo":
        info = object.__new__(cls)
        info._name, info._id = name, id
        return info

    @property
    def name(self) -> str:
        return self._name

    @property
    def id(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WorkerInfo) and (self._name, self._id) == (other._name, other._id)

    def __hash__(self) -> int:
        return hash((self._name, self._id))

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self._id}, name={self._name})"


@dataclass(frozen=True)
class View:
    """The members that a group has agreed on, by rank. Later views have greater numbers."""

    number: int
    members: tuple[WorkerInfo, ...]


class Agent:
    """A worker that has joined its group, with the methods of torch's `TensorPipeAgent`."""

    def __init__(
        self,
        worker: _native.Worker,
        options: TensorPipeRpcBackendOptions,
        is_static_group: bool,
        store: Any,
    ) -> None:
        self.worker, self.is_static_group, self.store = worker, is_static_group, store
        self.info = WorkerInfo._known(*worker.info(None))
        #: Takes its address out of the store.
        self.withdraw: Callable[[], None] = lambda: None
        self.stop_serving: Callable[[], None] = lambda: None
        self._options = options

    def leave_store(self) -> None:
        """References keep the agent, and must not keep the store's port or file."""
        self.withdraw()
        self.store, self.withdraw = None, lambda: None

    def get_worker_info(self, who: str | int | None = None) -> WorkerInfo:
        return self.info if who is None else WorkerInfo._known(*self.worker.info(callee(who)))

    def get_worker_infos(self) -> list[WorkerInfo]:
        return [WorkerInfo._known(*member) for member in self.worker.roster()]

    def get_debug_info(self) -> dict[str, str]:
        counts = self.worker.counts() | {"thread_pool_size": self._options.num_worker_threads}
        return {f"agent.{name}": str(count) for name, count in counts.items()}

    get_metrics = get_debug_info

    def sync(self) -> None:
        """Waits until every worker has called this, and all work in the group has ended."""
        self.worker.sync(0)

    def _get_backend_options(self) -> TensorPipeRpcBackendOptions:
        return self._options

    def _get_device_map(self, dst: WorkerInfo) -> DeviceMap:
        return dict(device_maps.get(dst.name, {}))

    def place(self, device: torch.device, peer: str | int, is_reply: bool) -> torch.device:
        """Where a tensor on `device` is to land. Only the caller knows, for the reply too."""
        name = self.get_worker_info(peer).name
        pairs = device_maps.get(name, {})
        if is_reply:
            pairs = {there: here for here, there in pairs.items()}
        if device not in pairs and device.type != "cpu":
            raise RuntimeError(
                f"a tensor on {device} cannot go {'from' if is_reply else 'to'} {name!r}: move it "
                "to the CPU, or name its device in the caller's `set_device_map`"
            )
        return pairs.get(device, device)


def current() -> Agent:
    if running is None:
        if is_exiting and threading.current_thread() is not threading.main_thread():
            raise SystemExit  # It ends a daemon thread in silence.
        raise RuntimeError(f"RPC has not been initialized: {absence or 'call `init_rpc` first'}")
    return running


def callee(to: object) -> str | int:
    if isinstance(to, str):
        return to
    if isinstance(to, WorkerInfo):
        return to._name
    if not isinstance(to, int):
        raise ValueError(f"a worker is given by its name, rank or WorkerInfo, not by {to!r}")
    if not 0 <= to < 2**32:
        raise RuntimeError(f"could not find destination: no worker has the rank {to}")
    return to
