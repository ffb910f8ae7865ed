"""Splitting parts into pieces, each of which lies wholly on one worker."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradwire import rpc
from gradwire.nn import RemoteModule, _remote_children
from gradwire.optim import DistributedOptimizer
from gradwire.optim._calls import Owner, owner_of

_DEEPEST = 32


class Piece(NamedTuple):
    name: str
    # The thing itself if it is local, and otherwise a reference.
    held: Any
    # For a share of an optimizer: each group's parameters, as the whole optimizer numbers them.
    numbers: list[list[int]] | None = None

    def value(self) -> Any:
        return self.held.local_value() if isinstance(self.held, rpc.RRef) else self.held


def join(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def split(part: Any, timeout: float, name: str = "", depth: int = 0) -> Iterator[Piece]:
    if depth > _DEEPEST:
        raise ValueError(f"{name!r} is nested over {_DEEPEST} deep: does a part contain itself?")
    inner: dict[str, Any] = {}
    if isinstance(part, RemoteModule):
        inner = {name: part.module_rref}
    elif isinstance(part, rpc.RRef):
        if part.is_owner():
            inner = {name: part.local_value()}
        else:
            args = (part, timeout, name, depth + 1)
            yield from rpc.rpc_sync(part.owner(), _split_there, args, timeout=timeout)
    elif isinstance(part, nn.Module):
        yield Piece(name, part)
        inner = {join(name, key[:-1]): child for key, child in _remote_children(part).items()}
    elif isinstance(part, DistributedOptimizer):
        part._exchange_options()
        yield Piece(name, part)
        yield from (Piece(name, each.reference, each.numbers) for each in part._numbered_shares())
    elif isinstance(part, Tensor) or _has_state(part):
        yield Piece(name, part)
    elif isinstance(part, Mapping):
        inner = {join(name, key): item for key, item in part.items()}
    elif isinstance(part, list | tuple):
        inner = {join(name, index): item for index, item in enumerate(part)}
    else:
        raise TypeError(
            f"{name or 'the model'!r} is a {type(part).__name__}, which cannot be restored in "
            "place: it is no tensor, and has no state_dict. Plain values belong in the state"
        )
    for inner_name, item in inner.items():
        yield from split(item, timeout, inner_name, depth + 1)


def by_owner(pieces: Iterator[Piece]) -> dict[Owner, list[Piece]]:
    owned: dict[Owner, list[Piece]] = {}
    for piece in pieces:
        owner = owner_of(piece.held) if isinstance(piece.held, rpc.RRef) else None
        owned.setdefault(owner, []).append(piece)
    return owned


def _has_state(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def _split_there(part: rpc.RRef[Any], timeout: float, name: str, depth: int) -> list[Piece]:
    return [
        piece if isinstance(piece.held, rpc.RRef) else piece._replace(held=rpc.RRef(piece.held))
        for piece in split(part, timeout, name, depth)
    ]
