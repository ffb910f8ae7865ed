"""A module that lives on another worker."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn, Self, SupportsIndex

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gradwire import rpc
from gradwire._torch import pickling

__all__ = ["RemoteModule"]

# What a RemoteModule has when it arrives in a call, besides its two forward functions.
_REMOTE_MODULE_PICKLED_ATTRIBUTES = (
    *vars(nn.Module()),
    "on",
    "device",
    "module_rref",
    "is_device_map_set",
    "is_scriptable",
)


class _LocalState(OrderedDict[str, Any]):
    """A `destination` for a parent's `state_dict`, which remote children leave alone."""


class RemoteModule(nn.Module):
    """Stands for `module_cls(*args, **kwargs)`, which is made and kept on another worker.

    `remote_device` is `"worker/device"` or `"rank:N/device"`, and the device is the CPU unless
    named. The constructor does not wait: if making the module fails, its first use says so.

    `forward`, like calling it, runs the module there, and `forward_async` gives a future for that.
    Inputs are moved to the module's device, and outputs to the CPU unless a device map is set.

    It can be sent in calls, and every copy stands for the same module. Methods that need the
    weights here are refused: see `remote_parameters`, `get_module_rref` and `gradwire.checkpoint`.
    """

    on: str | int
    device: str
    module_rref: rpc.RRef[nn.Module]
    forward: Callable[..., Any]
    forward_async: Callable[..., torch.futures.Future[Any]]

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., nn.Module],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        on, device = _parse(remote_device)
        recipe = (module_cls, tuple(args or ()), dict(kwargs or {}), device)
        self._attach(on, device, rpc.remote(on, _create, recipe))

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: rpc.RRef[nn.Module]) -> RemoteModule:
        """Stands for a module that exists already, and is on that device."""
        if not isinstance(module_rref, rpc.RRef):
            raise TypeError(f"module_rref must be an RRef, not a {type(module_rref).__name__}")
        return _restore(RemoteModule, *_parse(remote_device), module_rref, True)

    def _attach(self, on: str | int, device: str, module_rref: rpc.RRef[nn.Module]) -> None:
        super().__init__()
        owner = module_rref.owner()
        self.on = on
        self.device = device
        self.module_rref = module_rref
        self.is_device_map_set = bool(rpc._get_current_rpc_agent()._get_device_map(owner))
        self.is_scriptable = False
        # Attributes, as in torch. Bound methods would be a cycle, which keeps the module alive.
        target = (owner, module_rref, device, self.is_device_map_set)
        self.forward_async = partial(_call, rpc.rpc_async, target)
        self.forward = partial(_call, rpc.rpc_sync, target)

    def remote_parameters(self, recurse: bool = True) -> list[rpc.RRef[nn.Parameter]]:
        """References to the module's parameters, as a `DistributedOptimizer` takes them."""
        module = self.module_rref
        return list(rpc.rpc_sync(module.owner(), _parameters, (module, recurse)))

    def get_module_rref(self) -> rpc.RRef[nn.Module]:
        """A reference to the module itself."""
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        """Sets the remote module's mode, and waits until that is done. `eval` does likewise."""
        rpc.rpc_sync(self.module_rref.owner(), _train, (self.module_rref, mode))
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(kwargs.get("destination"), _LocalState):
            _refuse("state_dict")
        return kwargs["destination"]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if not pickling.is_in_call():
            raise RuntimeError(
                "Cannot pickle RemoteModule in python pickler. RemoteModule can only be pickled "
                "when using RPC. To store its weights, use gradwire.checkpoint"
            )
        return _restore, (type(self), self.on, self.device, self.module_rref, self.training)

    def __repr__(self) -> str:
        worker = f"rank:{self.on}" if isinstance(self.on, int) else self.on
        return f"{type(self).__name__}('{worker}/{self.device}')"


_ADVICE = {
    "parameters": " Please use ``remote_parameters`` instead.",
    "state_dict": " Please use ``gradwire.checkpoint.state_dict`` instead.",
    "load_state_dict": " Please use ``gradwire.checkpoint.load`` instead.",
}


def _refuse(method: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"Method ``{method}`` not supported for RemoteModule.{_ADVICE.get(method, '')}"
    )


# These would act on the empty stand-in, and seem to have worked.
for _method in (
    *("add_module", "register_buffer", "register_parameter", "load_state_dict", "extra_repr"),
    *("apply", "requires_grad_", "share_memory", "zero_grad"),
    *("to", "type", "cpu", "cuda", "ipu", "xpu", "bfloat16", "double", "float", "half"),
    *("register_backward_hook", "register_forward_hook", "register_forward_pre_hook"),
    *("buffers", "children", "modules", "parameters"),
    *("named_buffers", "named_children", "named_modules", "named_parameters"),
):
    setattr(RemoteModule, _method, staticmethod(partial(_refuse, _method)))


def _parse(remote_device: str) -> tuple[str | int, str]:
    """The worker's name or rank, and the device. A device alone is one of this worker's."""
    text = str(remote_device)
    if "/" not in text and _is_device(text):
        return rpc.get_worker_info().name, text
    match = re.fullmatch(r"(?:rank:([0-9]+)|([^/:]+))(?:/([^/]*))?", text)
    if match is None:
        raise ValueError(
            f"Could not parse remote_device: {text}. The valid format is '<workername>/<device>' "
            "or 'rank:<rank>/<device>'"
        )
    rank, name, device = match.groups()
    return name or int(rank), "cpu" if device is None else str(torch.device(device))


def _is_device(text: str) -> bool:
    try:
        torch.device(text)
    except RuntimeError:
        return False
    return True


def _restore(
    cls: type[RemoteModule],
    on: str | int,
    device: str,
    module_rref: rpc.RRef[nn.Module],
    training: bool,
) -> RemoteModule:
    module = object.__new__(cls)
    module._attach(on, device, module_rref)
    module.training = training
    return module


def _call(send: Callable[..., Any], target: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    owner, *module = target
    return send(owner, _forward, (*module, args, kwargs))


# The rest runs on the module's owner.


def _create(
    module_cls: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], device: str
) -> nn.Module:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"and got a {type(module).__name__}"
        )
    _move(module, device)
    return module


def _move(module: nn.Module, device: str) -> None:
    """`module.to(device)`, except that remote children stay where they are."""
    if not _remote_children(module):
        module.to(device)
    elif not isinstance(module, RemoteModule):
        module._apply(lambda tensor: tensor.to(device), recurse=False)
        for child in module.children():
            _move(child, device)


def _remote_children(module: nn.Module, prefix: str = "") -> dict[str, RemoteModule]:
    """The RemoteModules at any depth, by the prefix that their keys have in a `state_dict`."""
    if isinstance(module, RemoteModule):
        return {prefix: module}
    found = {}
    for name, child in module._modules.items():
        if child is not None:
            found.update(_remote_children(child, f"{prefix}{name}."))
    return found


def _forward(
    module: rpc.RRef[nn.Module],
    device: str,
    is_device_map_set: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if device == "cpu":
        return module.local_value()(*args, **kwargs)
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    output = module.local_value()(*args, **kwargs)
    return output if is_device_map_set else tree_map_only(Tensor, Tensor.cpu, output)


def _parameters(module: rpc.RRef[nn.Module], recurse: bool) -> list[rpc.RRef[nn.Parameter]]:
    own: dict[int, rpc.RRef[nn.Parameter]] = {}

    def visit(each: nn.Module) -> None:
        if isinstance(each, RemoteModule):
            own.update((id(reference), reference) for reference in each.remote_parameters(recurse))
            return
        for parameter in each.parameters(recurse=False):
            if id(parameter) not in own:
                own[id(parameter)] = rpc.RRef(parameter)
        for child in each.children() if recurse else ():
            visit(child)

    visit(module.local_value())
    return list(own.values())


def _train(module: rpc.RRef[nn.Module], mode: bool) -> None:
    module.local_value().train(mode)
