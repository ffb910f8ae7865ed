"""A worker's options, where torch has them."""

from .._torch.options import DeviceType, RpcBackendOptions, TensorPipeRpcBackendOptions

__all__ = ["DeviceType", "RpcBackendOptions", "TensorPipeRpcBackendOptions"]
