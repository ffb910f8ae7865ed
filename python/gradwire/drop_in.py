"""Importing this puts gradwire in place of torch's RPC, in this process and those that it starts.

It must come before the program takes names from `torch.distributed`. It does not import torch, so a
program can still set torch's variables afterwards.
"""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_RPC_PARTS = ["api", "backend_registry", "constants", "functions", "internal", "options"]

# `import torch` loads these itself, so they are replaced after it.
_REPLACED = {
    "torch.distributed.rpc": "gradwire.rpc",
    **{f"torch.distributed.rpc.{part}": f"gradwire.rpc.{part}" for part in _RPC_PARTS},
    "torch.distributed.autograd": "gradwire.autograd",
    "torch._C._distributed_rpc": "gradwire.rpc",
    "torch._C._distributed_autograd": "gradwire.autograd",
}
# These are ours when they are first asked for. The rest of their packages stays torch's.
_ALIASED = {
    "torch.distributed.optim.optimizer": "gradwire.optim",
    "torch.distributed.nn.api.remote_module": "gradwire.nn",
}


def _replace(name: str, ours: str) -> None:
    parent, _, child = name.rpartition(".")
    sys.modules[name] = module = importlib.import_module(ours)
    if parent in sys.modules:
        setattr(sys.modules[parent], child, module)


def _after_torch(_: ModuleType) -> None:
    for name, ours in _REPLACED.items():
        _replace(name, ours)
    from ._torch import agent
    from ._torch.references import RRef

    agent.is_standing_in = True
    ddp = importlib.import_module("torch.nn.parallel.distributed")
    vars(ddp).update(RRef=RRef, RPC_AVAILABLE=True)


def _exporting(name: str, ours: str) -> Callable[[ModuleType], None]:
    return lambda package: setattr(package, name, getattr(importlib.import_module(ours), name))


_AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    "torch": _after_torch,
    "torch.distributed.optim": _exporting("DistributedOptimizer", "gradwire.optim"),
    "torch.distributed.nn": _exporting("RemoteModule", "gradwire.nn"),
    "torch.distributed.nn.api": lambda _: None,
}


class _Then(Loader):
    """Loads a module as `loader` does, or as an empty one, and then calls `after`."""

    def __init__(self, loader: Loader | None, after: Callable[[ModuleType], None]) -> None:
        self._loader, self._after = loader, after

    def exec_module(self, module: ModuleType) -> None:
        if self._loader and module.__spec__:
            module.__loader__ = module.__spec__.loader = self._loader
            self._loader.exec_module(module)
        self._after(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _ALIASED:
            return ModuleSpec(name, _Then(None, lambda _: _replace(name, _ALIASED[name])))
        if name not in _AFTER_IMPORT:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None and name == "torch":
            return None
        # A later torch may lack the package.
        spec = spec or ModuleSpec(name, None, is_package=True)
        spec.loader = _Then(spec.loader, _AFTER_IMPORT[name])
        return spec


def _install() -> None:
    # `gradwire-drop-in.pth` imports this module in each Python that starts with it set.
    os.environ["GRADWIRE_DROP_IN"] = "1"
    sys.meta_path.insert(0, _Finder())
    for name, after in _AFTER_IMPORT.items():
        if name in sys.modules:
            after(sys.modules[name])
    for name in _ALIASED.keys() & sys.modules.keys():
        _replace(name, _ALIASED[name])


_install()
