"""The core's `Engine::trace` and `Engine::backward`, as one run of torch's own engine.

A tensor that is sent leaves a *token*: a scalar whose node gives the tensor its seed. A sweep adds
the tokens up, and gives those additions the lowest priority. torch's engine therefore comes to a
token, and waits for its seed, only when nothing else is left to do, and from last to first.

A root is such a token, a loss, or a parameter that was sent as it is.
"""

import contextlib
import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, Variable

from .. import _native
from . import contexts, replicas, tensors

# torch's stubs lack the private methods of a node.
Node = Any

_ID = "gradwire.id"
# These end in the bits 11, as none of the extension's ids does.
_ids = itertools.count(3, 4)
# A graph that Python has walked is freed by recursion, which is harmless up to this many nodes.
_SHALLOW = 1000
_Leaf = torch._C._functions.AccumulateGrad

with torch.inference_mode(False):
    # Every received tensor hangs from this leaf, so asking for its gradient runs all their nodes.
    _ANCHOR = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
    _ONE = torch.ones_like(_ANCHOR)


class _Run:
    """What the nodes need of the sweep that runs them."""

    def __init__(self, sweep: _native.Sweep) -> None:
        self.sweep = sweep
        self.places: dict[Node, int] = {}
        self.deposits: list[tuple[Tensor, Tensor]] = []
        #: The sequence number of the operation that torch will come to last.
        self.last_operation = sys.maxsize


class _Thread(threading.local):
    run: _Run | None = None


_thread = _Thread()
_diverting = threading.Lock()


class _Sent(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.device = tensor.device
        return _ONE.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Tensor:
        run = _thread.run
        assert run is not None, "only a sweep has tokens"
        seed = tensors.import_(run.sweep.seed(run.places[ctx]))
        return seed if seed.device == ctx.device else seed.to(ctx.device)


class _Received(Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, arrived: _native.Tensor) -> Tensor:
        # The edge is in use for as long as this is held.
        ctx.arrived = arrived
        return tensors.import_(arrived)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        # An undefined gradient comes as zeros, so the sender is never left waiting.
        if run := _thread.run:
            if gradient.layout not in (torch.strided, torch.sparse_coo):
                gradient = gradient.to_sparse_coo()
            run.sweep.send_back(ctx.arrived.id, tensors.export(gradient, loans=[]))
            if run.last_operation < ctx._sequence_nr():
                run.sweep.flush()
        elif (context := contexts.current.get()) is not None and context.is_open:
            raise RuntimeError(
                "this tensor came from another worker, where a local backward pass cannot follow: "
                "use `backward(context_id, roots)` of distributed autograd, or detach the tensor"
            )
        return None, None


_SentNode: Any = _Sent._backward_cls
_ReceivedNode: Any = _Received._backward_cls


# What `Function.apply` adds to these is for `torch.func`, and costs as much as they do.
_send = super(Function, _Sent).apply
_receive = super(Function, _Received).apply


def _recorded(apply: Callable[..., Tensor], *arguments: object) -> Tensor:
    if torch.is_grad_enabled():
        return apply(*arguments)
    with torch.enable_grad():
        return apply(*arguments)


def _is_plain(parameter: Tensor) -> bool:
    """Whether its gradient may come in parts. Hooks and DDP must see the whole."""
    is_replicated = bool(replicas.of_parameter.data) and parameter in replicas.of_parameter
    return not (parameter._backward_hooks or is_replicated)


def root(tensor: Tensor) -> Tensor:
    """Where the gradient of `tensor`, as it is now, is to go. A token holds no elements."""
    if tensor.is_leaf and _is_plain(tensor):
        return tensor
    return _recorded(_send, tensor)


def receive(arrived: _native.Tensor) -> Tensor:
    """torch's tensor for one that has arrived, and may end an edge."""
    return _recorded(_receive, _ANCHOR, arrived) if arrived.is_edge else tensors.import_(arrived)


def _walk(roots: Sequence[Tensor]) -> dict[Node, int]:
    """Each node with the index of the first root that reaches it."""
    first: dict[Node, int] = {None: 0}
    for index, tensor in enumerate(roots):
        pending = [tensor.grad_fn]
        while pending:
            if (node := pending.pop()) not in first:
                first[node] = index
                for child, _ in node.next_functions:  # type: ignore[union-attr]
                    pending.append(child)
    del first[None]
    if len(first) > _SHALLOW:
        # Python frees nested tuples in stages, so let a tuple own the children.
        for node in first:
            node.metadata["gradwire.children"] = node.next_functions
    return first


def trace(roots: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The id of each operation, with the first root that reaches it.

    A DDP module and a parameter with hooks each count as one, since they need a single sweep.
    """
    first: dict[int, int] = {}
    for node, index in _walk(roots).items():
        if type(node) is _ReceivedNode:
            first[node.arrived.id] = index
        elif type(node) is _Leaf and (replica := replicas.of_parameter.get(node.variable)):
            first.setdefault(id(replica), index)
        elif type(node) is not _Leaf or node.variable._backward_hooks:
            first[node.metadata.setdefault(_ID, next(_ids))] = index
    return [*first.items()]


def add(total: Tensor, more: Tensor) -> Tensor:
    return more + total if total.layout != torch.strided else total + more


def _divert(node: Node) -> None:
    """Makes a parameter's node give its gradient to this thread's sweep, if there is one."""
    parameter = node.variable

    def hook(gradients: tuple[Tensor | None]) -> tuple[Tensor | None]:
        if (run := _thread.run) is None or gradients[0] is None:
            return gradients
        if replicas.of_parameter.data and parameter in replicas.of_parameter:
            return gradients
        run.deposits.append((parameter, gradients[0]))
        return (None,)

    with _diverting:
        if "gradwire.diverted" not in node.metadata:
            node.register_prehook(hook)
            node.metadata["gradwire.diverted"] = True


def backward(roots: Sequence[Tensor], sweep: _native.Sweep) -> None:
    """Differentiates the graph under `roots`, each operation once, and leaves `.grad` alone."""
    run, outer, computed = _Run(sweep), _thread.run, []
    for index, tensor in enumerate(roots):
        if (node := tensor.grad_fn) is not None:
            computed.append(tensor)
            run.places[node] = index
    _thread.run = run
    try:
        if computed:
            _run_engine(computed, run)
    finally:
        _thread.run = outer
    for index, parameter in enumerate(roots):
        if parameter.is_leaf:
            sweep.deposit(parameter, _fit(parameter, tensors.import_(sweep.seed(index))))
    _deposit(run.deposits, sweep)


def _run_engine(roots: list[Tensor], run: _Run) -> None:
    leaves = []
    for node in _walk(roots):
        if type(node) is _Leaf:
            if (leaf := node.variable).requires_grad:
                leaves.append(leaf)
                if leaf is not _ANCHOR:
                    _divert(node)
            continue
        if (number := node._sequence_nr()) == 0:  # Each thread counts from 0, which is taken below.
            node._set_sequence_nr(1)
        if number < run.last_operation and type(node) is not _ReceivedNode:
            run.last_operation = number
    if not leaves:
        return
    if not run.sweep.is_ready:
        roots = _chain(roots)
    seeds = [_ONE if type(it.grad_fn) is _SentNode else torch.ones_like(it) for it in roots]
    arguments = tuple(roots), tuple(seeds), run.sweep.keeps_graph, False, tuple(leaves)
    if not replicas.of_parameter.data:
        return _run_on_this_thread(arguments)
    with contextlib.ExitStack() as stack:
        for replica in replicas.among(leaves):
            stack.enter_context(replica.lend_grads(run.sweep))
        _run_on_this_thread(arguments)


def _run_on_this_thread(arguments: tuple[Any, ...]) -> None:
    """Otherwise a GPU's thread could queue work behind a node that is waiting for it."""
    was_enabled = torch._C._is_multithreading_enabled()
    torch._C._set_multithreading_enabled(False)
    try:
        # With `inputs`, a reentrant checkpoint fails. Without, it would write to `.grad`.
        engine = Variable._execution_engine
        engine.run_backward(*arguments, allow_unreachable=True, accumulate_grad=True)
    finally:
        torch._C._set_multithreading_enabled(was_enabled)


def _chain(roots: list[Tensor]) -> list[Tensor]:
    """The losses among `roots`, and the sum of the tokens."""
    tokens = [tensor for tensor in roots if type(tensor.grad_fn) is _SentNode]
    losses = [tensor for tensor in roots if type(tensor.grad_fn) is not _SentNode]
    total = _ONE
    with torch.enable_grad():
        for token in tokens:
            total = total + token
            total.grad_fn._set_sequence_nr(0)  # type: ignore[union-attr]
    return [*losses, total] if tokens else losses


def _fit(parameter: Tensor, gradient: Tensor) -> Tensor:
    """A seed comes from a peer, and meets none of torch's checks on its way to a parameter."""
    if gradient.shape != parameter.shape:
        shapes = [*gradient.shape], [*parameter.shape]
        raise RuntimeError("a gradient of shape {} came for a tensor of shape {}".format(*shapes))
    if not parameter.is_cpu or gradient.dtype is not parameter.dtype:
        gradient = gradient.to(parameter.device, parameter.dtype)
    return gradient if _is_laid_out_as(parameter, gradient) else _copy(parameter, gradient)


def _is_laid_out_as(parameter: Tensor, gradient: Tensor) -> bool:
    if gradient.is_sparse:
        return gradient._values().is_contiguous() and gradient._indices().is_contiguous()
    is_dense = gradient.layout == parameter.layout == torch.strided
    return not is_dense or gradient.stride() == parameter.stride()


def _copy(parameter: Tensor, gradient: Tensor) -> Tensor:
    if gradient.layout == parameter.layout == torch.strided:
        return torch.empty_like(parameter.detach()).copy_(gradient)
    return gradient.clone()


def _memory(gradient: Tensor) -> int:
    if gradient.is_sparse:
        return _memory(gradient._values())
    is_plain = gradient.layout == torch.strided and type(gradient) is Tensor
    return gradient.untyped_storage().data_ptr() if is_plain else id(gradient)


def _deposit(deposits: list[tuple[Tensor, Tensor]], sweep: _native.Sweep) -> None:
    """Programs change gradients in place, so each must be a tensor of its own, as `.grad` is."""
    if not deposits:
        return
    users = Counter(_memory(gradient) for _, gradient in deposits)
    # The last shows what the count is for one that nothing else holds.
    *counts, alone = [sys.getrefcount(pair[1]) for pair in [*deposits, (_ONE, _ONE.detach())]]
    for (parameter, gradient), count in zip(deposits, counts, strict=True):
        is_own = count <= alone and users[_memory(gradient)] == 1
        keep = is_own and _is_laid_out_as(parameter, gradient)
        sweep.deposit(parameter, gradient if keep else _copy(parameter, gradient))
