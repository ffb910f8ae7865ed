"""What replicas keep equal. The extension calls `apply`, `save`, `load` and `digest`."""

import functools
import hashlib
import io
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import _native
from ._parts import Buffer, Description, Gradient, Summed

Forward = Callable[[int], Tensor | tuple[Tensor, float]]

# A tensor is hashed in pieces of this size, so that it is never copied whole.
_HASHED_BYTES = 1 << 20


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def _remove(hooks: dict[int, RemovableHandle]) -> None:
    for hook in hooks.values():
        hook.remove()


class State:
    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        others: Sequence[Stateful],
        before_update: Callable[[], object] | None,
    ) -> None:
        self.progress: Any = None
        self.described: list[Description] = []
        self._optimizers, self._before_update = optimizers, before_update
        self._stateful: list[Stateful] = [module, *optimizers, *others]
        own = {id(it): it for it in module.parameters()}
        self._outside = [it for key, it in self._optimized().items() if key not in own]
        tables = (nn.Embedding, nn.EmbeddingBag)
        sparse = {id(it.weight) for it in module.modules() if isinstance(it, tables) and it.sparse}
        self._gradients = {
            id(it): Gradient(it, id(it) in sparse, self.described)
            for it in [*own.values(), *self._outside]
        }
        # Those that are not saved are caches, which each replica may keep as it likes.
        # Sparse ones are taken for constants.
        saved, owners = module.state_dict().keys(), dict(module.named_modules())
        self._buffers = [
            Buffer(owners[owner], name, Summed(buffer, True, self.described))
            for path, buffer in module.named_buffers()
            for owner, _, name in [path.rpartition(".")]
            if path in saved and buffer.layout == torch.strided
        ]
        self._hooks: dict[int, RemovableHandle] = {}
        # The hooks do not keep this object, and go with it.
        self.unhook = weakref.finalize(self, _remove, self._hooks)
        self._shard: _native.Shard | None = None

    def _optimized(self) -> dict[int, Tensor]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return {id(it): it for group in groups for it in group["params"]}

    def prepare(self) -> None:
        """Comes before each step, since parameters may have been thawed or added."""
        if not self._gradients.keys() >= self._optimized().keys():
            raise RuntimeError("the optimizer has a parameter that came after the replica was made")
        for key, gradient in self._gradients.items():
            parameter = gradient.parameter
            if parameter.requires_grad and key not in self._hooks:
                hook = functools.partial(State._on_gradient, weakref.ref(self), key)
                self._hooks[key] = parameter.register_post_accumulate_grad_hook(hook)

    @staticmethod
    def _on_gradient(weak: "weakref.ref[State]", key: int, _: Tensor) -> None:
        if (state := weak()) is not None and state._shard is not None:
            state._gradients[key].move_to(state._shard)

    def compute(self, forward: Forward, shard: _native.Shard) -> float:
        """Adds a shard's gradients, and gives its loss."""
        for gradient in self._gradients.values():
            gradient.parameter.grad = None
        before = [buffer.note() for buffer in self._buffers]
        try:
            loss = self._differentiate(forward(shard.index), shard)
        finally:
            # Not sooner: the backward pass may need the buffers, or run the forward pass again.
            after = [it.restore(old) for it, old in zip(self._buffers, before, strict=True)]
        for buffer, old, new in zip(self._buffers, before, after, strict=True):
            if new is not None:
                buffer.add_change(shard, old, new)
        return loss

    def _differentiate(self, result: object, shard: _native.Shard) -> float:
        loss, count = result if isinstance(result, tuple) and len(result) == 2 else (result, 1)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError("`forward` must give a loss of one element, or that and a count")
        shard.set_weight(float(count))
        if count == 0:
            return 0.0
        self._shard = shard
        try:
            loss.backward()
        finally:
            self._shard = None
        # `forward` may have run backward passes of its own, to parameters that this one missed.
        for gradient in self._gradients.values():
            gradient.move_to(shard)
        return float(loss.item())

    def apply(self, means: list[_native.Block | None]) -> None:
        for gradient in self._gradients.values():
            gradient.set(means)
        for buffer in self._buffers:
            buffer.advance(means)
        if self._before_update is not None:
            self._before_update()
        for optimizer in self._optimizers:
            optimizer.step()

    def save(self) -> bytes:
        states = [it.state_dict() for it in self._stateful]
        outside = [it.detach() for it in self._outside]
        torch.save((states, outside, self.progress), file := io.BytesIO())
        return file.getvalue()

    def load(self, saved: bytes) -> None:
        # A member of the group can run any code here by a call too.
        loaded = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False)
        states, outside, self.progress = loaded
        if len(states) != len(self._stateful):
            raise ValueError("it has another number of optimizers, or of `stateful` objects")
        for stateful, state in zip(self._stateful, states, strict=True):
            stateful.load_state_dict(state)
        for parameter, values in zip(self._outside, outside, strict=True):
            parameter.detach().copy_(values)

    def digest(self) -> int:
        hasher, piece = hashlib.blake2b(digest_size=8), bytearray(_HASHED_BYTES)
        window = torch.frombuffer(piece, dtype=torch.uint8)
        parameters = [gradient.parameter.detach() for gradient in self._gradients.values()]
        for tensor in [*parameters, *(buffer.tensor for buffer in self._buffers)]:
            if tensor.numel():
                for part in tensor.contiguous().view(-1).view(torch.uint8).split(_HASHED_BYTES):
                    window[: len(part)].copy_(part)
                    hasher.update(memoryview(piece)[: len(part)])
        return int.from_bytes(hasher.digest())
