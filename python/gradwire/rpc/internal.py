"""torch's private pickler, which programs extend or replace."""

import enum
import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._torch import pickling
from .._torch.references import RRef

__all__ = ["PythonUDF", "RPCExecMode", "deserialize", "serialize"]


class RPCExecMode(enum.Enum):
    SYNC = "sync"
    ASYNC = "async"
    ASYNC_JIT = "async_jit"
    REMOTE = "remote"


class PythonUDF(NamedTuple):
    func: Callable[..., Any]
    args: Any
    kwargs: Any


class _InternalRPCPickler:
    """Turns a value into bytes and a list of the tensors and references in it, and back."""

    def _register_reducer(self, obj_class: type, reducer: Callable[[Any], Any]) -> None:
        pickling.reducers.setdefault(obj_class, reducer)

    def serialize(self, obj: object) -> tuple[bytes, list[Any]]:
        table: list[Any] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                if isinstance(value, RRef):
                    value._lend()
                elif not isinstance(value, Tensor):
                    return None
                table.append(value)
                return len(table) - 1

            def reducer_override(self, value: object) -> Any:
                reducer = pickling.reducers.get(type(value))
                return reducer(value) if reducer else NotImplemented

        Pickler(file := io.BytesIO()).dump(obj)
        return file.getvalue(), table

    def deserialize(self, binary_data: bytes, tensor_table: list[Any]) -> Any:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return tensor_table[index]

        return Unpickler(io.BytesIO(binary_data)).load()


_internal_rpc_pickler = _InternalRPCPickler()
serialize = _internal_rpc_pickler.serialize
deserialize = _internal_rpc_pickler.deserialize


def _build_rpc_profiling_key(
    exec_type: RPCExecMode, func_name: str, current_worker_name: str, dst_worker_name: str
) -> str:
    return f"rpc_{exec_type.value}#{func_name}({current_worker_name} -> {dst_worker_name})"
