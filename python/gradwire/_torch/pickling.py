"""A value as a pickle, with its tensors, references and streams beside it."""

import functools
import io
import pickle
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .. import _native
from . import agent, sweep, tensors

#: A lone plain tensor needs no pickle.
Payload = tuple[bytes, list[_native.Tensor], list[Any]]

#: How a program's own types are to be pickled in calls.
reducers: dict[type, Callable[[Any], Any]] = {}

_COMPRESSED = {
    torch.sparse_csr: (Tensor.crow_indices, Tensor.col_indices),
    torch.sparse_bsr: (Tensor.crow_indices, Tensor.col_indices),
    torch.sparse_csc: (Tensor.ccol_indices, Tensor.row_indices),
    torch.sparse_bsc: (Tensor.ccol_indices, Tensor.row_indices),
}
# No reducer applies to these, so they need no pickler of ours.
_ATOMS = {type(None), bool, int, float, str}
_USUAL_REDUCTIONS = Tensor.__reduce_ex__, Parameter.__reduce_ex__
# Half of what a message may have. Further constants go inside the pickle, which is slower.
_MOST_BUFFERS = 1 << 15
# TorchScript is on its way out of torch.
_ScriptModule = getattr(torch.jit, "ScriptModule", ())
_ScriptFunction = getattr(torch.jit, "ScriptFunction", None)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Thread(threading.local):
    """Pickle has no way to hand these down."""

    packer: "_Packer | None" = None
    #: What is being unpacked, and the callee if it is a reply.
    arrived: tuple[Payload, str | int | None] | None = None


_thread = _Thread()


def pack(
    value: object,
    has_edges: bool,
    callee: str | int | None = None,
    loans: list[tensors.Loan] | None = None,
    copied: frozenset[int] = frozenset(),
) -> Payload:
    """`has_edges` says whether gradients are to come back. `tensors.export` explains `loans`."""
    if type(value) in _ATOMS:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL), [], []
    if is_plain(value, has_edges):
        return b"", [export(value, has_edges, loans)], []
    file = io.BytesIO()
    packer, outer = _Packer(file, pickle.HIGHEST_PROTOCOL), _thread.packer
    packer.has_edges, packer.callee, packer.loans = has_edges, callee, loans
    packer.tensors, packer.references = [], []
    if has_edges:
        packer.copied, packer.edges = set(copied), set()
    _thread.packer = packer
    try:
        packer.dump(value)
    finally:
        _thread.packer = outer
    if has_edges and not packer.edges.isdisjoint(packer.copied):
        # A parameter came before its module, as an optimizer's may.
        return pack(value, has_edges, callee, loans, frozenset(packer.copied))
    return file.getvalue(), packer.tensors, packer.references


def unpack(payload: Payload, callee: str | int | None = None) -> Any:
    if not payload[1] and not payload[2]:
        return pickle.loads(payload[0])
    if torch.is_inference_mode_enabled():
        # What arrives is not to depend on the thread that happens to read it.
        with torch.inference_mode(False):
            return unpack(payload, callee)
    outer, _thread.arrived = _thread.arrived, (payload, callee)
    try:
        return pickle.loads(payload[0]) if payload[0] else _plain(0)
    finally:
        _thread.arrived = outer


def is_plain(value: object, has_edges: bool) -> TypeGuard[Tensor]:
    """Whether it is a tensor that arrives whole by `export` alone."""
    return (
        type(value) is Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and value.dtype in tensors.CODES
        and (has_edges or not value.requires_grad)
        and not (value.is_nested or vars(value) or agent.device_maps or Tensor in reducers)
    )


def export(tensor: Tensor, has_edges: bool, loans: list[tensors.Loan] | None) -> _native.Tensor:
    root = sweep.root(tensor) if has_edges and tensor.requires_grad else None
    return tensors.export(tensor, loans, root, True)


def is_in_call() -> bool:
    """Whether what is being pickled is part of a call."""
    return _thread.packer is not None


def attach_reference(reference: _native.Reference | _native.Stream) -> int:
    """Gives the index by which `arrived_reference` finds it."""
    assert _thread.packer is not None
    _thread.packer.references.append(reference)
    return len(_thread.packer.references) - 1


def arrived_reference(index: int) -> Any:
    if _thread.arrived is None:
        raise pickle.UnpicklingError(
            "an RRef or a Stream can only be unpickled as part of its call"
        )
    return _thread.arrived[0][2][index]


class _Packer(pickle.Pickler):
    has_edges: bool
    callee: str | int | None
    loans: list[tensors.Loan] | None
    tensors: list[_native.Tensor]
    references: list[_native.Reference | _native.Stream]
    # A module that travels is a copy, with parameters of its own, so those are given no edges.
    copied: set[int]
    edges: set[int]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return NotImplemented
        if kind in reducers:
            return reducers[kind](value)
        if issubclass(kind, Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, _ScriptModule):
            return _script_module, (value.save_to_buffer(),)
        if issubclass(kind, Module) and self.has_edges:
            self.copied.update(map(id, vars(value).get("_parameters", {}).values()))
        elif kind is _ScriptFunction:
            return _script_function, (value.qualified_name,)
        elif issubclass(kind, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _operator, (str(value),)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        kind, needs_gradient = type(tensor), tensor.requires_grad
        is_edge = needs_gradient and self.has_edges and id(tensor) not in self.copied
        if is_edge and tensor.is_leaf:
            self.edges.add(id(tensor))
        if kind is not Tensor:
            if (
                kind.__reduce_ex__ not in _USUAL_REDUCTIONS
                or kind.__reduce__ is not object.__reduce__
            ):
                return NotImplemented
            if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                return _left_to_torch(tensor, is_edge)
            with torch._C.DisableTorchFunctionSubclass():
                return self._reduce_with_state(tensor, is_edge)
        if is_plain(tensor, is_edge):
            if len(self.tensors) >= _MOST_BUFFERS and not is_edge:
                return tensor.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return _plain, (self._attach(tensor, is_edge),)
        return self._reduce_with_state(tensor, is_edge)

    def _attach(self, tensor: Tensor, is_edge: bool) -> int:
        self.tensors.append(export(tensor, is_edge, self.loans))
        return len(self.tensors) - 1

    def _reduce_with_state(self, tensor: Tensor, is_edge: bool) -> Any:
        if tensor.is_meta:
            return NotImplemented
        if tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
            return _left_to_torch(tensor, is_edge)
        device = tensor.device
        if self.callee is not None and (not tensor.is_cpu or agent.device_maps):
            device = agent.current().place(device, self.callee, is_reply=False)
        arguments = *self._parts(tensor, is_edge), device, type(tensor), tensor.requires_grad
        state = torch._utils._get_obj_state(tensor)
        return _dressed, arguments, state or None, None, None, torch._utils._set_obj_state

    def _parts(
        self, tensor: Tensor, is_edge: bool
    ) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        """A function and its arguments that give the tensor's elements again, on the CPU."""
        if tensor.layout in _COMPRESSED:
            rank = tensor.dim() - tensor.dense_dim()
            if is_edge:
                is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
                block = tensor.values().shape[rank - 1 : rank + 1] if is_blocked else None
                with torch.enable_grad():
                    index = self._attach(tensor.to_sparse_coo(), True)
                return _recompressed, (index, tensor.layout, block)
            parts = (*(of(tensor) for of in _COMPRESSED[tensor.layout]), tensor.detach().values())
            return _compressed, (
                [self._attach(it, False) for it in parts],
                tensor.shape,
                tensor.layout,
            )
        if tensor.dtype not in tensors.CODES:
            # torch only stores these types.
            bits = tensor.view(_INTEGERS[tensor.itemsize])
            return _reinterpreted, (self._attach(bits, False), tensor.dtype)
        return _tensor, (self._attach(tensor, is_edge),)


def _left_to_torch(tensor: Tensor, is_edge: bool) -> Any:
    if is_edge:
        raise TypeError(
            f"a gradient cannot come back to this {type(tensor).__name__}, which is neither "
            "strided nor sparse: send a plain tensor, or detach it"
        )
    if tensor.is_mkldnn:
        return Tensor.to_mkldnn, (tensor.detach().to_dense(),)
    return NotImplemented


def _plain(index: int) -> Tensor:
    tensor = _tensor(index)
    return _placed(tensor, tensor.device) if agent.device_maps else tensor


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    callee = _thread.arrived[1] if _thread.arrived else None
    if callee is not None and (device.type != "cpu" or agent.device_maps):
        device = agent.current().place(device, callee, is_reply=True)
    with torch.enable_grad():
        return tensor.to(device)


def _tensor(index: int) -> Tensor:
    if _thread.arrived is None:
        raise pickle.UnpicklingError("this tensor can only be unpickled as part of its call")
    return sweep.receive(_thread.arrived[0][1][index])


def _compressed(indices: list[int], shape: torch.Size, layout: torch.layout) -> Tensor:
    compressed, plain, values = map(_tensor, indices)
    return torch.sparse_compressed_tensor(compressed, plain, values, shape, layout=layout)


def _recompressed(index: int, layout: torch.layout, block: tuple[int, int] | None) -> Tensor:
    return _tensor(index).to_sparse(layout=layout, blocksize=block)


def _reinterpreted(index: int, dtype: torch.dtype) -> Tensor:
    return _tensor(index).view(dtype)


def _dressed(
    elements: Callable[..., Tensor],
    arguments: tuple[Any, ...],
    device: torch.device,
    kind: type[Tensor],
    needs_gradient: bool,
) -> Tensor:
    with torch.enable_grad():
        tensor = _placed(elements(*arguments), device)
        if tensor.requires_grad:
            return tensor if kind is Tensor else tensor.as_subclass(kind)
    if kind is Tensor:
        return tensor.requires_grad_(needs_gradient)
    return Tensor._make_subclass(kind, tensor, needs_gradient)


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _script_function(name: str) -> Any:
    if (function := torch.jit._state._python_cu.find_function(name)) is None:
        raise AttributeError(f"the TorchScript function {name} is not defined here")
    return function


def _script_module(saved: bytes) -> Any:
    return torch.jit._serialization.load(io.BytesIO(saved))
