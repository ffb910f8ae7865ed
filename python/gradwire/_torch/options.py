"""A worker's options."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

import torch

DeviceType = int | str | torch.device
DeviceMap = dict[torch.device, torch.device]

DEFAULT_RPC_TIMEOUT_SEC = 60.0
DEFAULT_INIT_METHOD = "env://"
DEFAULT_NUM_WORKER_THREADS = 16
DEFAULT_SHUTDOWN_TIMEOUT = 0.0
UNSET_RPC_TIMEOUT = -1.0

# TensorPipe's, each with whether we have its like. Those given are choices, of which one will do.
_TRANSPORTS = {"shm": True, "uv": True, "ibv": False}
_CHANNELS = {
    **dict.fromkeys(["basic", "cma", "mpt_uv", "cuda_basic"], True),
    **dict.fromkeys(["cuda_gdr", "cuda_ipc", "cuda_xth"], False),
}


def _seconds(name: str, value: float) -> float:
    if not isinstance(value, Real):
        raise TypeError(
            f"incompatible constructor arguments: `{name}` is a number of seconds, not {value!r}"
        )
    if not value >= 0:
        raise ValueError(f"`{name}` cannot be {value}")
    return float(value)


def _check_choices(option: str, given: Sequence[str] | None, known: dict[str, bool]) -> None:
    if given is not None and not (set(given) <= set(known) and any(known[it] for it in given)):
        usable = [name for name, is_usable in known.items() if is_usable]
        raise ValueError(
            f"gradwire cannot honour `{option}={given!r}`: it has the like of {usable}"
        )


class RpcBackendOptions:
    """The options that every backend has."""

    def __init__(
        self, rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC, init_method: str = DEFAULT_INIT_METHOD
    ) -> None:
        self.rpc_timeout = _seconds("rpc_timeout", rpc_timeout)
        self.init_method = init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """torch's options, under torch's name.

    Args:
        num_worker_threads: How many handlers run at once, not counting those that wait for calls.
        rpc_timeout: The default timeout of a call in seconds, or 0 for none.
        init_method: Where the group meets: one of torch's URLs, or `gradwire://HOST:PORT`. For an
            elastic group that may list more addresses after commas, at which ranks 1, 2 and so on
            listen. A worker joins through any of them.
        device_maps: For each callee, the device there for each device here.
        devices: The accelerators that this worker uses. It is only checked that they exist.
        silence_limit: Seconds of silence after which a worker is declared dead. It is not torch's.
        elastic: Whether any member may die, leave or come back, rank 0 too, once `world_size` of
            them have founded the group. It is not torch's.
    """

    def __init__(
        self,
        *,
        num_worker_threads: int = DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[DeviceType, DeviceType]] | None = None,
        devices: Iterable[DeviceType] | None = None,
        silence_limit: float = 10.0,
        elastic: bool = False,
        _transports: Sequence[str] | None = None,
        _channels: Sequence[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self.num_worker_threads = num_worker_threads
        self.silence_limit = _seconds("silence_limit", silence_limit)
        self.elastic = elastic
        self._transports, self._channels = _transports, _channels
        self.device_maps: dict[str, DeviceMap] = {}
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or [])

    def set_device_map(self, to: str, device_map: Mapping[DeviceType, DeviceType]) -> None:
        """Adds to the map for calls to `to`. Replies and gradients take the way back."""
        merged = dict(self.device_maps.get(to, {}))
        for here, there in ((torch.device(a), torch.device(b)) for a, b in device_map.items()):
            if merged.setdefault(here, there) != there or [*merged.values()].count(there) > 1:
                raise ValueError(
                    f"`set_device_map` only supports 1-to-1 mapping, and {here} to {there} "
                    f"clashes with another pair for {to!r}"
                )
        self.device_maps[to] = merged

    def set_devices(self, devices: Iterable[DeviceType]) -> None:
        self.devices = [torch.device(device) for device in devices]

    @property
    def _uses_shared_memory(self) -> bool:
        return self._transports is None or "shm" in self._transports

    def _check(self) -> None:
        """Programs set the attributes too, so this waits until the worker starts."""
        _seconds("rpc_timeout", self.rpc_timeout)
        _check_choices("_transports", self._transports, _TRANSPORTS)
        _check_choices("_channels", self._channels, _CHANNELS)
        if not isinstance(self.elastic, bool):
            raise TypeError(f"`elastic` is True or False, not {self.elastic!r}")
        if self.num_worker_threads < 1:
            raise ValueError(f"`num_worker_threads` cannot be {self.num_worker_threads}")
        mapped = [device for device_map in self.device_maps.values() for device in device_map]
        for option, devices in ("devices", self.devices), ("device_maps", mapped):
            for device in devices:
                count = getattr(getattr(torch, device.type, None), "device_count", None)
                if count and (device.index or 0) >= count():
                    raise ValueError(f"`{option}` has the invalid device {device}: it is not here")
