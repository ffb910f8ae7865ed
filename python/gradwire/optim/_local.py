"""One owner's share of a distributed optimizer."""

from __future__ import annotations

import copy
import inspect
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from torch import Tensor
from torch.utils._pytree import tree_map

from gradwire import autograd, rpc
from gradwire._torch import saved
from gradwire.optim import _unwrapped

Options: TypeAlias = dict[str, Any]
# The options that have been set anew, by the index of their group.
Changes: TypeAlias = dict[int, Options]

# Calls name a share by its key, since every copy of a reference that travels must be counted.
_by_key: WeakValueDictionary[int, LocalOptimizer] = WeakValueDictionary()


class LocalOptimizer:
    """An ordinary optimizer, `optim`, that takes its gradients from a context."""

    def __init__(self, optim: Any, parameters: list[Tensor]) -> None:
        self.optim = optim
        self.parameters = parameters

    @property
    def groups(self) -> list[Options]:
        # A user's class needs only a `step`.
        return getattr(self.optim, "param_groups", None) or [{"params": self.parameters}]

    def apply(self, changes: Changes) -> None:
        for index, group in enumerate(self.groups):
            group.update(changes.get(index, ()))


class Created(NamedTuple):
    reference: rpc.RRef[LocalOptimizer]
    key: int
    defaults: Options
    options: list[Options]
    # For each group, where its parameters stood in the caller's list; None if the class made one.
    positions: list[list[int | None]]


def options_of(group: Options) -> Options:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def copy_to_cpu(tree: Any) -> Any:
    """A copy that later steps do not change, and that can travel without a device map."""

    def copy_leaf(leaf: Any) -> Any:
        return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else copy.copy(leaf)

    return tree_map(copy_leaf, tree)


def create(
    factory: Callable[..., Any],
    references: list[dict[int, rpc.RRef[Any]]],
    options: list[Options] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Created:
    """`references` has each group's parameters by position. A plain list has no `options`."""
    position_of: dict[int, int] = {}
    groups = []
    for group in references:
        distinct = {}
        for position, reference in group.items():
            parameter = reference.local_value()
            if not isinstance(parameter, Tensor):
                raise TypeError(
                    f"parameter {position} refers to a {type(parameter).__name__}, not to a tensor"
                )
            distinct[id(parameter)] = parameter
            position_of.setdefault(id(parameter), position)
        groups.append(list(distinct.values()))
    parameters = [parameter for group in groups for parameter in group]

    params: list[Any] = list(parameters)
    if options is not None:
        params = [{**own, "params": group} for own, group in zip(options, groups, strict=True)]
    local = LocalOptimizer(_unwrapped.construct(factory, params, *args, **kwargs), parameters)
    closure = inspect.signature(local.optim.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise TypeError(
            f"{type(local.optim).__name__} needs a closure that runs the whole model again, "
            "which one owner's share of a DistributedOptimizer cannot do"
        )
    saved.protect(parameters)
    key = secrets.randbits(63)
    _by_key[key] = local
    return Created(
        rpc.RRef(local),
        key,
        copy_to_cpu(getattr(local.optim, "defaults", {})),
        [copy_to_cpu(options_of(group)) for group in local.groups],
        [[position_of.get(id(p)) for p in group["params"]] for group in local.groups],
    )


def _find(key: int) -> LocalOptimizer:
    local = _by_key.get(key)
    if local is None:
        raise RuntimeError("this optimizer's share is gone: its owner has restarted or shut down")
    return local


def _gradients(context_id: int) -> dict[Tensor, Tensor]:
    try:
        autograd._retrieve_context(context_id)
    except RuntimeError:
        return {}  # The context never came here.
    return autograd.get_gradients(context_id)


def step(key: int, context_id: int, changes: Changes) -> None:
    local = _find(key)
    parameters = local.parameters
    gradients = _gradients(context_id)
    with saved.updating(parameters):
        if changes:
            local.apply(changes)
        before = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = gradients.get(parameter)
            _unwrapped.step(local.optim)
        finally:
            for parameter, grad in zip(parameters, before, strict=True):
                parameter.grad = grad


def exchange_options(key: int, changes: Changes) -> list[Options]:
    local = _find(key)
    with saved.updating([]):
        local.apply(changes)
        return [copy_to_cpu(options_of(group)) for group in local.groups]


def state_dict(key: int) -> Any:
    with saved.updating([]):
        return copy_to_cpu(_unwrapped.method(_find(key).optim, "state_dict")())


def load_state_dict(key: int, state: dict[str, Any]) -> None:
    with saved.updating([]):
        # torch keeps the tensors that it is given, which in a direct call are the caller's.
        _unwrapped.method(_find(key).optim, "load_state_dict")(copy_to_cpu(state))
