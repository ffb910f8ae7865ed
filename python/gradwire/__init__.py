"""Remote calls, remote references and one backward pass through them, for PyTorch.

`rpc`, `autograd`, `optim` and `nn` have the API of their namesakes in `torch.distributed`, and
`import gradwire.drop_in` puts them in their place. Importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "Stream",
    "autograd",
    "checkpoint",
    "collectives",
    "interop",
    "nn",
    "optim",
    "replica",
    "rpc",
    "trace",
]

if TYPE_CHECKING:
    from . import autograd, checkpoint, collectives, interop, nn, optim, replica, rpc, trace
    from ._torch.streams import Stream


def __getattr__(name: str) -> Any:
    if name == "Stream":
        return importlib.import_module(f"{__name__}._torch.streams").Stream
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
