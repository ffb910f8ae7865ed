"""A function and its arguments as a payload.

Most calls in training have some references and then some tensors as their arguments. Those are left
beside a pickle of the function alone, which spares a third of such a call's work in Python.
"""

import functools
import pickle
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

from . import pickling, sweep, tensors
from .pickling import Payload

#: `RRef`, which is built on calls and so cannot be imported here.
rref_type: Any = None

Call = tuple[Callable[..., Any], tuple[Any, ...], Mapping[str, Any] | None]

_pickled = functools.lru_cache(maxsize=1024)(pickle.dumps)


def pack(
    call: Call, has_edges: bool, callee: str | int, loans: list[tensors.Loan] | None
) -> Payload:
    function, args, kwargs = call
    # A builtin that has a `self` may be a method, whose object would have to travel.
    kind = type(function)
    is_named = kind is FunctionType or (kind is BuiltinFunctionType and function.__self__ is None)  # type: ignore[attr-defined]
    if is_named and not kwargs and 16 >= len(args) == len({*map(id, args)}):
        references = 0
        while references < len(args) and type(args[references]) is rref_type:
            references += 1
        for argument in args[references:]:
            if not pickling.is_plain(argument, has_edges):
                break
        else:
            exported = [pickling.export(tensor, has_edges, loans) for tensor in args[references:]]
            return _pickled(function), exported, [rref._lend() for rref in args[:references]]
    return pickling.pack(call, has_edges, callee, loans)


def unpack(request: Payload) -> Call:
    call = pickling.unpack(request)
    if type(call) is tuple:
        return call
    return call, (*map(rref_type._of, request[2]), *map(sweep.receive, request[1])), None
