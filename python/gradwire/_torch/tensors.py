"""The elements of torch's tensors as the core's buffers, and back."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native

# By the codes of the core's element types. An older torch lacks the last few.
_NAMES = """
    uint8 uint32 int16 int32 int64 bfloat16 float16 float32 float64 float8_e4m3fn bool int8 uint16
    uint64 complex32 complex64 complex128 float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2
"""
_DTYPES: dict[int, torch.dtype] = {
    code: getattr(torch, name) for code, name in enumerate(_NAMES.split()) if hasattr(torch, name)
}
CODES = {dtype: code for code, dtype in _DTYPES.items()}

# A copy of less costs no more than a loan does.
_LEAST_BORROWED_BYTES = 32 << 10
# A view keeps its gaps, and so its strides, while they at most double it or stay under this.
_SMALL_SPAN_BYTES = 8 << 10

#: Holds a tensor whose memory a message has borrowed.
Loan = list[Tensor]


def export(
    tensor: Tensor,
    loans: list[Loan] | None = None,
    root: Tensor | None = None,
    keeps_strides: bool = False,
) -> _native.Tensor:
    """The core's tensor for a strided or COO `tensor`. `root` is what `sweep.root` gave for it.

    It is a copy unless there is a list of `loans`. Then the tensor must not change until it has
    left, and if that is in doubt the loans must be given to `secure`.
    """
    is_parameter, sparse = root is tensor, None
    if tensor.is_sparse:
        tensor = tensor.detach()
        sparse = tensor.shape, tensor._indices().cpu().contiguous(), tensor.is_coalesced()
        tensor, keeps_strides = tensor._values(), False
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
        tensor = tensor.detach().to("cpu", copy=True).resolve_conj().resolve_neg()
    if not tensor.is_contiguous() and not (keeps_strides and _has_few_gaps(tensor)):
        tensor = (tensor.detach() if tensor.requires_grad else tensor).contiguous()
    if (code := CODES.get(tensor.dtype)) is None:
        raise TypeError(f"a tensor of {tensor.dtype} can only be sent in a call to Python")
    loan = None
    if loans is not None and tensor.nbytes >= _LEAST_BORROWED_BYTES:
        loans.append(loan := [tensor.detach()])
    return _native.Tensor(tensor, code, loan, sparse, root, is_parameter)


def _has_few_gaps(tensor: Tensor) -> bool:
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return span * tensor.itemsize <= max(2 * tensor.nbytes, _SMALL_SPAN_BYTES)


def secure(loans: list[Loan]) -> None:
    """Keeps borrowed memory alive for a message that may be on its way, though its call has ended.

    `resize_` would free it under the message. After this, the tensor moves when it is next changed.
    """
    for loan in loans:
        if loan[0].untyped_storage().resizable():
            # torch refuses for shared memory, which cannot be resized either.
            with contextlib.suppress(RuntimeError):
                loan.append(torch._lazy_clone(loan[0]))


def import_(arrived: _native.Tensor) -> Tensor:
    """A constant on the CPU that has taken over the memory of `arrived`."""
    code, shape, block, strides, sparse = arrived.take()
    if (dtype := _DTYPES.get(code)) is None:
        raise TypeError(f"this torch is too old for a tensor of {_NAMES.split()[code]}")
    if sparse is None:
        return _dense(block, dtype, shape, strides)
    indices, (dimensions, count), is_coalesced = sparse
    return torch.sparse_coo_tensor(
        _dense(indices, torch.int64, (dimensions, count), None),
        _dense(block, dtype, (count, *shape[dimensions:]), None),
        shape,
        device="cpu",
        is_coalesced=is_coalesced,
        check_invariants=False,  # The core has checked the indices.
    )


def _dense(
    block: _native.Block | None,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int] | None,
) -> Tensor:
    if block is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(block, dtype=dtype)
    # In place, since a view could not be changed in place once it ends an edge.
    return flat.resize_(shape) if strides is None else flat.as_strided_(shape, strides)
