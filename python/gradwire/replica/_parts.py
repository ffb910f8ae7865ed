"""Parameters and buffers as the arrays that a step sums."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _native

#: A length, whether it is of float64 and not float32, and whether steps often leave it out.
Description = tuple[int, bool, bool]


class Summed:
    """How a tensor's like is summed: flat, on the CPU, and in no less than single precision."""

    def __init__(self, like: Tensor, is_rare: bool, described: list[Description]) -> None:
        self._shape, self._is_complex = like.shape, like.is_complex()
        is_narrow = like.is_floating_point() and like.itemsize < 8
        self._is_f64 = not (is_narrow or (self._is_complex and like.itemsize < 16))
        self._dtype = torch.float64 if self._is_f64 else torch.float32
        self._index = len(described)
        described.append((like.numel() * (1 + self._is_complex), self._is_f64, is_rare))

    def widen(self, values: Tensor) -> Tensor:
        if values.dtype is self._dtype and values.is_cpu and not values.is_neg():
            return values.contiguous()
        real = torch.view_as_real(values.resolve_conj()) if self._is_complex else values
        return real.to("cpu", self._dtype).resolve_neg().contiguous()

    def add(self, shard: _native.Shard, wide: Tensor) -> None:
        shard.add(self._index, wide, self._is_f64)

    def mean(self, means: list[_native.Block | None]) -> Tensor | None:
        """`None` if no shard has added to it."""
        if (block := means[self._index]) is None:
            return None
        flat = torch.frombuffer(block, dtype=self._dtype)
        if self._is_complex:
            return torch.view_as_complex(flat.view(*self._shape, 2))
        # It is quicker than a view.
        return flat.resize_(self._shape)


class Gradient:
    """A sparse one is summed densely, with a note of the rows that it has."""

    def __init__(self, parameter: Tensor, is_sparse: bool, described: list[Description]) -> None:
        self.parameter = parameter
        self._values = Summed(parameter, not parameter.requires_grad, described)
        rows = torch.empty(parameter.shape[:1], dtype=torch.float32, device="meta")
        self._rows = Summed(rows, not parameter.requires_grad, described) if is_sparse else None

    def move_to(self, shard: _native.Shard) -> None:
        if (term := self.parameter.grad) is None:
            return
        self.parameter.grad = None
        self._values.add(shard, self._values.widen(term.to_dense()))
        if self._rows is not None:
            came = torch.full(term.shape[:1], float(not term.is_sparse), dtype=torch.float32)
            if term.is_sparse:
                came[term._indices()[0].cpu()] = 1
            self._rows.add(shard, came)

    def set(self, means: list[_native.Block | None]) -> None:
        parameter, mean = self.parameter, self._values.mean(means)
        if mean is None:
            parameter.grad = None
        elif self._rows is not None and (came := self._rows.mean(means)) is not None:
            rows = came.nonzero().flatten()
            sparse = torch.sparse_coo_tensor(
                rows[None], mean[rows], mean.shape, is_coalesced=True, check_invariants=False
            )
            parameter.grad = sparse.to(parameter)
        elif parameter.is_contiguous():
            parameter.grad = mean.to(parameter)
        else:
            # Fused optimizers need the parameter's own strides.
            parameter.grad = torch.empty_like(parameter).copy_(mean)


class Noted(NamedTuple):
    """A buffer as a shard found it."""

    tensor: Tensor
    values: Tensor


@dataclass
class Buffer:
    """Each shard begins from the step's values, and the step applies the mean of their changes."""

    # A forward pass may put another tensor in its place, so it is looked up each time.
    owner: nn.Module
    name: str
    changes: Summed

    @property
    def tensor(self) -> Tensor:
        values: Tensor = getattr(self.owner, self.name)
        return values.detach()

    def note(self) -> Noted:
        own: Tensor = getattr(self.owner, self.name)
        return Noted(own, own.detach().clone())

    def restore(self, before: Noted) -> Tensor | None:
        """Undoes a forward pass, and gives the values that it had left, if they are others."""
        now: Tensor = getattr(self.owner, self.name)
        after = None if torch.equal(now, before.values) else now.detach().clone()
        if before.tensor.shape != before.values.shape:
            setattr(self.owner, self.name, before.values)
        elif now is not before.tensor or after is not None:
            # What has taken its place may be the program's data, and is left alone.
            setattr(self.owner, self.name, before.tensor)
            before.tensor.detach().copy_(before.values)
        return after

    def add_change(self, shard: _native.Shard, before: Noted, after: Tensor) -> None:
        if after.shape != before.values.shape:
            raise RuntimeError(
                f"a forward pass changed the shape of the buffer {self.name!r} of "
                f"{type(self.owner).__name__}. If it is a cache, make it `persistent=False`"
            )
        old, new = self.changes.widen(before.values), self.changes.widen(after)
        # A mask's infinities have no difference.
        self.changes.add(shard, torch.where(new == old, 0, new - old))

    def advance(self, means: list[_native.Block | None]) -> None:
        if (change := self.changes.mean(means)) is not None:
            values = self.tensor
            is_whole = not (values.is_floating_point() or values.is_complex())
            values.copy_(values.to(change) + (change.round() if is_whole else change))
