"""Remote calls and remote references, as in `torch.distributed.rpc`."""

import os
import warnings

import torch

from .. import autograd, trace
from .._native import NoQuorumError, RpcError, StaleError
from .._torch import agent, lifecycle
from .._torch.agent import Agent as RpcAgent
from .._torch.agent import Agent as TensorPipeAgent
from .._torch.agent import View, WorkerInfo
from .._torch.futures import Future
from .._torch.references import RRef
from .._torch.references import RRef as PyRRef
from . import api, backend_registry, constants, functions, internal, options
from .api import (
    AllGatherStates,
    _get_current_rpc_agent,
    _is_current_rpc_agent_set,
    _set_rpc_timeout,
    get_rpc_timeout,
    get_view,
    get_worker_info,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from .backend_registry import BackendType
from .options import RpcBackendOptions, TensorPipeRpcBackendOptions

__all__ = [
    "AllGatherStates",
    "BackendType",
    "Future",
    "NoQuorumError",
    "PyRRef",
    "RRef",
    "RpcAgent",
    "RpcBackendOptions",
    "RpcError",
    "StaleError",
    "TensorPipeAgent",
    "TensorPipeRpcBackendOptions",
    "View",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "_set_rpc_timeout",
    "api",
    "backend_registry",
    "constants",
    "functions",
    "get_rpc_timeout",
    "get_view",
    "get_worker_info",
    "init_rpc",
    "internal",
    "is_available",
    "options",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

_has_warned = False


def is_available() -> bool:
    return True


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Starts this process's worker, and joins its group.

    With a `world_size` it returns when all have come. Without one the group is dynamic, and its
    members come and go. With neither that nor a `rank`, both are taken from the launcher.
    The `world_size` of an elastic group is the number of its founders.
    """
    _warn_as_torch_does()
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError(f"Argument backend must be a member of BackendType, not {backend!r}")
    chosen = TensorPipeRpcBackendOptions() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(chosen, RpcBackendOptions):
        raise TypeError("Argument rpc_backend_options must be an instance of RpcBackendOptions")
    if not isinstance(chosen, TensorPipeRpcBackendOptions):
        raise TypeError(
            f"Could not infer backend for options of the type {type(chosen).__name__}: "
            "`rpc_backend_options` must be a `TensorPipeRpcBackendOptions`"
        )
    if os.environ.get("GRADWIRE_TRACE"):
        trace.start()
    lifecycle.start(name, rank, world_size or None, chosen)


def _warn_as_torch_does() -> None:
    """A program that uses torch's names gets torch's warning, which also says who serves it."""
    global _has_warned
    is_due = not _has_warned or torch.is_warn_always_enabled()
    if agent.is_standing_in and is_due and torch.__version__ >= "2.16":
        _has_warned = True
        message = "torch.distributed.rpc is deprecated by PyTorch, and gradwire stands in for it"
        warnings.warn(message, FutureWarning, stacklevel=3)


def enable_gil_profiling(flag: bool) -> None:
    if flag:
        raise NotImplementedError(
            "gradwire cannot honour `enable_gil_profiling`: see gradwire.trace"
        )


def _rref_context_get_debug_info() -> dict[str, str]:
    counts = agent.current().worker.counts()
    return {
        "num_owner_rrefs": str(counts["references.owned"]),
        "num_forks": str(counts["references.holders"]),
        "num_pending_users": str(counts["references.unconfirmed"]),
        "num_pending_futures": str(counts["calls.open"]),
    }


def _get_debug_info() -> dict[str, str]:
    of_agent = agent.current().get_debug_info()
    return _rref_context_get_debug_info() | of_agent | autograd._get_debug_info()
