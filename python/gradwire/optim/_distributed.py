"""The caller's side of a distributed optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gradwire import autograd, rpc
from gradwire.optim import _local
from gradwire.optim._calls import Owner, call_all, owner_of
from gradwire.optim._local import Changes, Options, copy_to_cpu, options_of


class Share(NamedTuple):
    reference: rpc.RRef[_local.LocalOptimizer]
    key: int
    # For each group, the numbers that the whole optimizer's `state_dict` gives these parameters.
    numbers: list[list[int]]


class DistributedOptimizer(torch.optim.Optimizer):
    """Optimizes parameters where they live, with one ordinary optimizer on each owner.

    `params_rref` holds `RRef`s to tensors, or groups: dicts with such a list as `"params"`, and
    options of their own. Each owner calls `optimizer_class(its_parameters, *args, **kwargs)`.

    What is set in `param_groups` reaches the owners with the next `step`. So any of torch's
    learning-rate schedulers can be given this optimizer, and runs in the caller's process::

        optimizer = DistributedOptimizer(torch.optim.Adam, layer.remote_parameters(), lr=1e-3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=10)
        with autograd.context() as context_id:
            autograd.backward(context_id, [layer(x).sum()])
            optimizer.step(context_id)
        scheduler.step()
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[rpc.RRef[Any]] | Iterable[dict[str, Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # The base class is what schedulers ask for. Its constructor wants tensors, so is not run.
        groups, options = _read_groups(params_rref)
        references = [reference for group in groups for reference in group]
        owned: dict[Owner, list[dict[int, rpc.RRef[Any]]]] = {}
        position = 0
        for index, group in enumerate(groups):
            for reference in group:
                share = owned.setdefault(owner_of(reference), [{} for _ in groups])
                share[index][position] = reference
                position += 1
        created = call_all(
            _local.create,
            [
                (owner, (optimizer_class, own, options, args, kwargs))
                for owner, own in owned.items()
            ],
        )

        # Only the owners know which references are to the same tensor, and what the defaults are.
        self.defaults = created[0].defaults if created else {}
        self.param_groups = []
        number_of: dict[int | None, int] = {}
        for index in range(max((len(each.options) for each in created), default=0)):
            holders = [each for each in created if index < len(each.options)]
            kept = sorted(p for each in holders for p in each.positions[index] if p is not None)
            number_of.update(zip(kept, range(len(number_of), len(references)), strict=False))
            params = [references[p] for p in kept]
            self.param_groups.append({"params": params, **holders[0].options[index]})
        self._owners = list(owned)
        self._shares = [
            Share(
                each.reference,
                each.key,
                [[number_of[p] for p in group if p is not None] for group in each.positions],
            )
            for each in created
        ]
        self._has_other_tensors = any(None in group for each in created for group in each.positions)
        self._sent = [_snapshot(options_of(group)) for group in self.param_groups]

    @property
    def remote_optimizers(self) -> list[rpc.RRef[Any]]:
        """A reference to each owner's share, whose `optim` is the ordinary optimizer."""
        return [share.reference for share in self._shares]

    def step(self, context_id: int) -> None:  # type: ignore[override]
        """Applies the gradients of that context, on all owners at once.

        A parameter without a gradient there is left alone, and so is every `.grad`. Steps on one
        worker take turns. If an owner fails, the others still step, and the first error is raised.
        """
        autograd._retrieve_context(context_id)
        changes = self._changes()
        self._on_owners(_local.step, context_id, changes)
        self._mark_sent(changes)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing, since each context starts without gradients."""

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, on the CPU, as the same optimizer in one process would give it."""
        shares = self._numbered_shares()
        self._exchange_options()
        state: dict[Any, Any] = {}
        whole: dict[str, Any] = {}
        for share, own in zip(shares, self._on_owners(_local.state_dict), strict=True):
            whole = own | whole
            number_of = dict(zip(_numbers(own), _flatten(share.numbers), strict=True))
            for key, value in own["state"].items():
                state.setdefault(number_of.get(key, key), value)
        groups, start = [], 0
        for group in self.param_groups:
            numbers = list(range(start, start + len(group["params"])))
            groups.append({**copy_to_cpu(options_of(group)), "params": numbers})
            start += len(numbers)
        return whole | {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of an optimizer, distributed or not, whose parameters had this order."""
        shares = self._numbered_shares()
        groups, state = state_dict["param_groups"], state_dict["state"]
        found, wanted = ([len(g["params"]) for g in each] for each in (groups, self.param_groups))
        if found != wanted:
            raise ValueError(
                f"the state is for groups of {found} parameters, and this optimizer's have {wanted}"
            )
        keys = _numbers(state_dict)
        common = {key: state[key] for key in state.keys() - set(keys)}
        calls = []
        for owner, share in zip(self._owners, shares, strict=True):
            own = {n: state[keys[n]] for n in _flatten(share.numbers) if keys[n] in state}
            own_groups = [
                {**options_of(group), "params": numbers}
                for group, numbers in zip(groups, share.numbers, strict=False)
            ]
            part = copy_to_cpu(state_dict | {"state": common | own, "param_groups": own_groups})
            calls.append((owner, (share.key, part)))
        call_all(_local.load_state_dict, calls)
        self._adopt_options()

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler leaves a wrapper named `step`, which cannot travel.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._owners = [owner_of(share.reference) for share in self._shares]

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise NotImplementedError(
            "a DistributedOptimizer's groups are fixed: make another one for further parameters"
        )

    def _refuse_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a DistributedOptimizer has no hooks: register them in its optimizer's constructor"
        )

    register_step_pre_hook = register_step_post_hook = _refuse_hook
    register_state_dict_pre_hook = register_state_dict_post_hook = _refuse_hook
    register_load_state_dict_pre_hook = register_load_state_dict_post_hook = _refuse_hook

    def _on_owners(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        shares = zip(self._owners, self._shares, strict=True)
        return call_all(function, [(owner, (share.key, *args)) for owner, share in shares])

    def _numbered_shares(self) -> list[Share]:
        if self._has_other_tensors:
            raise NotImplementedError(
                "this optimizer's groups hold tensors that it was not given, "
                "so its state cannot be matched with the parameters"
            )
        return self._shares

    def _changes(self) -> Changes:
        """Only changes are sent, since an optimizer may keep running values among its options."""
        changes: Changes = {}
        for index, (group, sent) in enumerate(zip(self.param_groups, self._sent, strict=True)):
            for name, value in group.items():
                known = sent.get(name, _UNSET)
                if known is not value and name != "params" and not _same(known, value):
                    changes.setdefault(index, {})[name] = _snapshot(value)
        return changes

    def _mark_sent(self, changes: Changes) -> None:
        for index, options in changes.items():
            self._sent[index].update(_snapshot(options))

    def _exchange_options(self) -> None:
        """Brings the owners' options and `param_groups` up to date with each other."""
        self._adopt_options(self._changes())

    def _adopt_options(self, changes: Changes | None = None) -> None:
        """Makes `param_groups` show what the owners have, once they have applied `changes`."""
        answers = self._on_owners(_local.exchange_options, changes or {})
        for index, group in enumerate(self.param_groups):
            holders = [
                (not share.numbers[index], options[index])
                for share, options in zip(self._shares, answers, strict=True)
                if index < len(options)
            ]
            # A checkpoint does not restore the options of an owner's empty group.
            group.update(min(holders, key=lambda holder: holder[0])[1])
            self._sent[index] = _snapshot(options_of(group))


_UNSET = object()


def _read_groups(params: Iterable[Any]) -> tuple[list[list[rpc.RRef[Any]]], list[Options] | None]:
    """Each group's references, and its options. A plain list is one group, and has none."""
    items: list[Any] = [params] if isinstance(params, rpc.RRef | Tensor) else list(params)
    options = None
    groups = [items]
    if items and all(isinstance(item, dict) for item in items):
        if not all("params" in item for item in items):
            raise ValueError('each parameter group needs a "params" entry')
        options = [options_of(item) for item in items]
        lists = [item["params"] for item in items]
        groups = [[each] if isinstance(each, rpc.RRef | Tensor) else list(each) for each in lists]
    for item in _flatten(groups):
        if not isinstance(item, rpc.RRef):
            raise TypeError(
                f"a DistributedOptimizer takes RRefs to parameters, and got a {type(item).__name__}"
                "; use RRef(parameter) for a local one, and remote_parameters() for a RemoteModule"
            )
    return groups, options


def _flatten(lists: Iterable[list[Any]]) -> list[Any]:
    return [item for each in lists for item in each]


def _numbers(state_dict: dict[str, Any]) -> list[Any]:
    return _flatten(group["params"] for group in state_dict["param_groups"])


def _snapshot(value: Any) -> Any:
    """A copy of as much of an option as can change in place, as a scheduler changes a tensor."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {name: _snapshot(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        items = [_snapshot(item) for item in value]
        if type(value) is list or any(a is not b for a, b in zip(items, value, strict=True)):
            return type(value)(items)
    return value


def _same(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, Tensor):
        return old.device == new.device and torch.equal(old, new)
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_same(old[name], new[name]) for name in old)
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return old is new or (old == new) is True
