"""How each kind of piece becomes entries, and is checked against them and restored from them."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gradwire.checkpoint._pieces import Piece, join
from gradwire.nn import _LocalState, _remote_children
from gradwire.optim import DistributedOptimizer, _unwrapped
from gradwire.optim._local import LocalOptimizer, options_of

Entries = dict[str, Any]


class Codec(Protocol):
    def entries(self) -> Entries:
        """The present state, which is not copied."""

    def compare(self, saved: Any, present: Any) -> str | None:
        """Why a saved entry cannot take the place of the present one, if it cannot."""

    def weights(self) -> list[Tensor]:
        """What `restore` overwrites, and a graph may have saved."""

    def restore(self, saved: Entries) -> None: ...


def codecs(pieces: list[Piece]) -> Iterator[Codec]:
    for piece in pieces:
        name, value = piece.name, piece.value()
        if isinstance(value, Tensor):
            yield TensorCodec(name, value)
        elif isinstance(value, nn.Module):
            yield ModuleCodec(name, value)
        elif isinstance(value, DistributedOptimizer):
            continue  # Its shares are pieces of their own.
        elif isinstance(value, LocalOptimizer):
            yield OptimizerCodec(name, value.optim, piece.numbers)
        elif isinstance(value, torch.optim.Optimizer):
            yield OptimizerCodec(name, value, None)
        else:
            yield ObjectCodec(name, value)


class TensorCodec:
    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name = name
        self.tensor = tensor

    def entries(self) -> Entries:
        return {self.name: self.tensor.detach()}

    def compare(self, saved: Any, present: Any) -> str | None:
        return _compare_tensors(saved, present)

    def weights(self) -> list[Tensor]:
        return [self.tensor]

    def restore(self, saved: Entries) -> None:
        with torch.no_grad():
            self.tensor.copy_(saved[self.name])


class ModuleCodec:
    """A module without its remote children."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name = name
        self.module = module

    def _state(self, **options: Any) -> Entries:
        if _remote_children(self.module):
            state = options["destination"] = _LocalState()
            vars(state)["_metadata"] = OrderedDict()
        entries: Entries = self.module.state_dict(**options)
        return entries

    def entries(self) -> Entries:
        return {join(self.name, key): value for key, value in self._state().items()}

    def compare(self, saved: Any, present: Any) -> str | None:
        # A lazy module takes its shapes from what it loads.
        if not isinstance(present, Tensor) or nn.parameter.is_lazy(present):
            return None
        return _compare_tensors(saved, present)

    def weights(self) -> list[Tensor]:
        return [each for each in self._state(keep_vars=True).values() if isinstance(each, Tensor)]

    def restore(self, saved: Entries) -> None:
        # Filling in the present state keeps its `_metadata`, which some layers consult.
        state = self._state()
        for key in state:
            value = saved[join(self.name, key)]
            # Weights are copied from the mapped file, but extra state is kept as it is given.
            state[key] = copy.deepcopy(value) if key.endswith("_extra_state") else value
        self.module.load_state_dict(state)


class OptimizerCodec:
    """An optimizer, or one share of a distributed one. An entry for each parameter fits both."""

    def __init__(self, name: str, optimizer: Any, numbers: list[list[int]] | None) -> None:
        self.name = name
        self.optimizer = optimizer
        if numbers is None:
            count = iter(range(sum(len(group["params"]) for group in optimizer.param_groups)))
            numbers = [[next(count) for _ in group["params"]] for group in optimizer.param_groups]
        self.numbers = numbers

    def entries(self) -> Entries:
        whole = dict(_unwrapped.method(self.optimizer, "state_dict")())
        state, groups = dict(whole.pop("state")), whole.pop("param_groups")
        common = {**whole, "state": state}  # The loop takes out what is not common.
        entries = {}
        for index, (group, numbers) in enumerate(zip(groups, self.numbers, strict=True)):
            options = options_of(group)
            parameters = self.optimizer.param_groups[index]["params"]
            for key, number, parameter in zip(group["params"], numbers, parameters, strict=True):
                entries[join(self.name, number)] = {
                    "class": type(self.optimizer).__name__,
                    "shape": list(parameter.shape),
                    "group": index,
                    "options": options,
                    "state": state.pop(key, {}),
                    "common": common,
                }
        return entries

    def compare(self, saved: Any, present: Any) -> str | None:
        return _compare_fields(saved, present, ("class", "shape", "group"))

    def weights(self) -> list[Tensor]:
        return []

    def restore(self, saved: Entries) -> None:
        state: dict[Any, Any] = {}
        common: dict[str, Any] = {}
        groups = []
        for group, numbers in zip(self.optimizer.param_groups, self.numbers, strict=True):
            options = options_of(group)
            for number in numbers:
                entry = saved[join(self.name, number)]
                options, common = entry["options"], entry["common"]
                if entry["state"]:
                    state[number] = entry["state"]
            groups.append({**options, "params": numbers})
        whole = {**common, "state": common.get("state", {}) | state, "param_groups": groups}
        _unwrapped.method(self.optimizer, "load_state_dict")(copy.deepcopy(whole))


class ObjectCodec:
    """A scheduler, or anything else with a `state_dict`."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value

    def entries(self) -> Entries:
        return {self.name: {"class": type(self.value).__name__, "state": self.value.state_dict()}}

    def compare(self, saved: Any, present: Any) -> str | None:
        return _compare_fields(saved, present, ("class",))

    def weights(self) -> list[Tensor]:
        return []

    def restore(self, saved: Entries) -> None:
        self.value.load_state_dict(copy.deepcopy(saved[self.name]["state"]))


def _compare_tensors(saved: Any, present: Tensor) -> str | None:
    if not isinstance(saved, Tensor):
        return "was not saved from a tensor"
    for field, old, new in (
        ("shape", list(saved.shape), list(present.shape)),
        ("dtype", saved.dtype, present.dtype),
        ("layout", saved.layout, present.layout),
    ):
        if old != new:
            return f"was saved with {field} {old}, and now has {new}"
    return None


def _compare_fields(saved: Any, present: Entries, fields: tuple[str, ...]) -> str | None:
    if not isinstance(saved, dict) or saved.keys() != present.keys():
        return f"was not saved from a {present['class']}"
    for field in fields:
        if saved[field] != present[field]:
            return f"was saved with {field} {saved[field]}, and now has {present[field]}"
    return None
