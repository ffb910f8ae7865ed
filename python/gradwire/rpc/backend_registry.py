"""torch's way to name a backend. There is one, and it goes by TensorPipe's name."""

import enum
from typing import Any, NoReturn

from .._torch.options import (
    DEFAULT_INIT_METHOD,
    DEFAULT_RPC_TIMEOUT_SEC,
    TensorPipeRpcBackendOptions,
)

__all__ = ["BackendType", "backend_registered", "construct_rpc_backend_options", "register_backend"]


class BackendType(enum.Enum):
    TENSORPIPE = enum.auto()


def backend_registered(backend_name: str) -> bool:
    return backend_name in BackendType.__members__


def register_backend(backend_name: str, *_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        f"gradwire cannot honour `register_backend({backend_name!r})`: its backends are in Rust"
    )


def construct_rpc_backend_options(
    backend: BackendType,
    rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC,
    init_method: str = DEFAULT_INIT_METHOD,
    **kwargs: Any,
) -> TensorPipeRpcBackendOptions:
    return TensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **kwargs)
