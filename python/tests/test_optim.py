"""A distributed optimizer does what the same optimizer does in one process."""

import copy
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo  # Plain optimizers need it, and each forked worker would take seconds over it.
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule
from gradwire.optim import DistributedOptimizer

# Interleaved, and with the caller among them, so that a share's order is not the whole's.
OWNERS = (1, 0, 2, 1)


def weight(seed):
    return nn.Parameter(torch.randn(3, 3, generator=torch.Generator().manual_seed(seed)))


def term(parameter, step):
    if isinstance(parameter, rpc.RRef):
        parameter = parameter.local_value()
    return ((parameter - step) ** 2).sum()


def value(reference):
    return reference.local_value().detach().clone()


def outside_the_context(function, *args):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function, *args).result()


class Twins:
    """The same weights, spread over the workers and in this process."""

    def __init__(self, optimizer_class, *args, arrange=list, **kwargs):
        self.remote = [rpc.remote(owner, weight, (i,)) for i, owner in enumerate(OWNERS)]
        self.local = [weight(i) for i in range(len(OWNERS))]
        self.distributed = DistributedOptimizer(
            optimizer_class, arrange(self.remote), *args, **copy.deepcopy(kwargs)
        )
        self.plain = optimizer_class(arrange(self.local), *args, **kwargs)
        self.steps = 0

    def step(self, used=(0, 1, 2, 3)):
        self.steps += 1
        with autograd.context() as context_id:
            terms = [rpc.rpc_sync(OWNERS[i], term, (self.remote[i], self.steps)) for i in used]
            autograd.backward(context_id, [sum(terms)])
            self.distributed.step(context_id)
        self.plain.zero_grad()
        sum(term(self.local[i], self.steps) for i in used).backward()
        self.plain.step()

    def check(self, label=""):
        for reference, expected in zip(self.remote, self.local, strict=True):
            assert torch.equal(rpc.rpc_sync(reference.owner(), value, (reference,)), expected), (
                label
            )


class Counting(optim.Optimizer):
    """Keeps a running value among its options, as D-Adaptation does."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] / group["count"] * parameter.grad


def test_every_class_of_torch_gives_the_weights_of_one_process(group):
    def drive():
        names = [name for name in optim.__all__ if isinstance(getattr(optim, name), type)]
        names = [name for name in names if issubclass(getattr(optim, name), optim.Optimizer)]
        names = sorted(set(names) - {"Optimizer", "LBFGS", "SparseAdam"})
        assert {"SGD", "Adam", "NAdam", "Adafactor"} <= set(names)
        for name in names:
            twins = Twins(getattr(optim, name), 0.05)
            for _ in range(3):
                twins.step()
            twins.check(name)
            assert not torch.equal(twins.local[0], weight(0))

    group(drive, size=3)


def look_up(table, rows):
    return table.local_value()(rows).square().sum()


def sparse_table():
    return nn.Embedding.from_pretrained(weight(0), freeze=False, sparse=True)


def weight_of(module):
    return module.local_value().weight


def test_sparse_gradients(group):
    def drive():
        table, twin, rows = rpc.remote(1, sparse_table), sparse_table(), torch.tensor([2, 0, 2])
        reference = rpc.remote(1, weight_of, (table,))
        with autograd.context() as context_id:
            autograd.backward(context_id, [rpc.rpc_sync(1, look_up, (table, rows))])
            DistributedOptimizer(optim.SparseAdam, [reference], lr=0.1).step(context_id)
        twin(rows).square().sum().backward()
        optim.SparseAdam(twin.parameters(), lr=0.1).step()
        assert torch.equal(reference.to_here(), twin.weight)

    group(drive)


def test_unused_parameters_and_unreached_owners_are_skipped(group):
    def drive():
        twins = Twins(optim.Adam, lr=0.1, weight_decay=0.5)
        for used in [(0, 1, 2, 3), (0,), (1,), (2, 3)]:
            twins.step(used)
            twins.check(used)

    group(drive, size=3)


def test_a_step_from_another_thread_finds_an_owner_without_the_context(group):
    def drive():
        near, far = weight(0), rpc.remote(1, weight, (1,))
        optimizer = DistributedOptimizer(optim.SGD, [rpc.RRef(near), far], lr=1.0)
        with autograd.context() as context_id:
            autograd.backward(context_id, [near.sum()])
            outside_the_context(optimizer.step, context_id)
        assert torch.equal(near, weight(0) - 1)
        assert torch.equal(far.to_here(), weight(1))

    group(drive)


def test_grad_is_neither_applied_nor_changed(group):
    def drive():
        used, unused, bare = weight(0), weight(1), weight(2)
        grads = used.grad, unused.grad = torch.full((3, 3), 7.0), torch.full((3, 3), 8.0)
        optimizer = DistributedOptimizer(optim.SGD, map(rpc.RRef, (used, unused, bare)), lr=1.0)
        with autograd.context() as context_id:
            autograd.backward(context_id, [(used + bare).sum()])
            optimizer.step(context_id)
        assert torch.equal(used, weight(0) - 1)
        assert torch.equal(unused, weight(1))
        assert used.grad is grads[0]
        assert unused.grad is grads[1]
        assert bare.grad is None

    group(drive, size=1)


def same_tensor(reference):
    return reference.local_value()


def test_a_parameter_named_twice_counts_once(group):
    def drive():
        first = rpc.remote(1, weight, (0,))
        second = rpc.remote(1, same_tensor, (first,))
        optimizer = DistributedOptimizer(optim.SGD, [first, second, first], lr=0.25)
        assert len(optimizer.param_groups[0]["params"]) == 1
        with autograd.context() as context_id:
            autograd.backward(context_id, [rpc.rpc_sync(1, term, (first, 0))])
            optimizer.step(context_id)
        assert torch.equal(first.to_here(), weight(0) / 2)
        with pytest.raises(ValueError, match="more than one parameter group"):
            DistributedOptimizer(optim.SGD, [{"params": first}, {"params": second, "lr": 1.0}])

    group(drive)


def in_groups(parameters):
    return [{"params": parameters[2:], "lr": 0.2}, {"params": parameters[:2], "momentum": 0.5}]


def test_groups_have_their_own_options(group):
    def drive():
        twins = Twins(optim.SGD, arrange=in_groups, lr=0.01, momentum=0.9)
        groups = twins.distributed.param_groups
        assert [(group["lr"], group["momentum"]) for group in groups] == [(0.2, 0.9), (0.01, 0.5)]
        for _ in range(3):
            twins.step()
        twins.check()

    group(drive, size=3)


SCHEDULES = {
    "step": lambda o: lr_scheduler.StepLR(o, step_size=2),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: n % 2]),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, max_lr=[0.1, 0.2], total_steps=8),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.ExponentialLR(o, 0.5)], [3]
    ),
}


def test_torch_schedulers_drive_it(group):
    def drive():
        for name, schedule in SCHEDULES.items():
            twins = Twins(optim.SGD, arrange=in_groups, lr=0.01, momentum=0.9)
            with warnings.catch_warnings(action="error", category=UserWarning):
                schedulers = schedule(twins.distributed), schedule(twins.plain)
                for _ in range(6):
                    twins.step()
                    for scheduler in schedulers:
                        scheduler.step(*[1.0] * (name == "plateau"))
            twins.check(name)
            assert schedulers[0].get_last_lr() == schedulers[1].get_last_lr() != [0.2, 0.01]

    group(drive, size=3)


def test_a_rate_that_is_a_tensor_is_followed(group):
    def drive():
        twins = Twins(optim.Adam, lr=torch.tensor(0.1))
        schedulers = [lr_scheduler.ExponentialLR(o, 0.5) for o in (twins.distributed, twins.plain)]
        for _ in range(3):
            twins.step()
            for scheduler in schedulers:
                scheduler.step()
        twins.check()

    group(drive, size=3)


def test_a_users_class_keeps_its_running_options(group):
    def drive():
        twins = Twins(Counting, lr=0.1)
        for rate in 0.1, 0.3, 0.2:
            twins.distributed.param_groups[0]["lr"] = twins.plain.param_groups[0]["lr"] = rate
            twins.step()
        twins.check()
        assert twins.distributed.state_dict() == twins.plain.state_dict()

    group(drive, size=3)


def test_state_goes_to_and_from_a_plain_optimizer(group):
    def drive():
        twins = Twins(optim.Adam, arrange=in_groups, lr=0.1)
        twins.step((0, 1, 2))
        twins.distributed.param_groups[1]["lr"] = twins.plain.param_groups[1]["lr"] = 0.3
        state, expected = twins.distributed.state_dict(), copy.deepcopy(twins.plain.state_dict())
        twins.distributed.param_groups[1]["lr"] = twins.plain.param_groups[1]["lr"] = 0.7
        twins.step()
        assert state["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(state["state"], expected["state"], rtol=0, atol=0)

        twins.distributed.load_state_dict(expected)
        twins.plain.load_state_dict(copy.deepcopy(state))
        assert twins.distributed.param_groups[1]["lr"] == 0.3
        twins.step()
        twins.check()
        torch.testing.assert_close(state["state"], expected["state"], rtol=0, atol=0)
        with pytest.raises(ValueError, match=r"groups of \[1\] parameters.* have \[2, 2\]"):
            twins.distributed.load_state_dict(optim.Adam([weight(0)]).state_dict())

    group(drive, size=3)


class FailsOnSome:
    """No subclass of `Optimizer`, which torch does not ask for either."""

    def __init__(self, params, ranks):
        self.params, self.ranks = params, ranks

    def step(self):
        rank = rpc.get_worker_info().id
        if rank in self.ranks:
            raise ZeroDivisionError(f"failed on {rank}")
        self.params[0].data.zero_()


def test_all_owners_step_and_the_first_error_is_raised(group):
    def drive():
        near = weight(0)
        references = [rpc.remote(1, weight, (1,)), rpc.RRef(near), rpc.remote(2, weight, (2,))]
        optimizer = DistributedOptimizer(FailsOnSome, references, ranks=(0, 1))
        with autograd.context() as context_id:
            autograd.backward(context_id, [near.sum()])
            with pytest.raises(ZeroDivisionError, match="failed on 1"):
                optimizer.step(context_id)
        assert not references[2].to_here().any()
        assert near.grad is None

    group(drive, size=3)


MEETING = threading.Barrier(2)


def meet():
    MEETING.wait(timeout=30)


class Meeting(FailsOnSome):
    def step(self):
        rpc.rpc_sync(0, meet)
        super().step()


def test_owners_step_at_once(group):
    def drive():
        references = [rpc.remote(rank, weight, (rank,)) for rank in (1, 2)]
        with autograd.context() as context_id:
            DistributedOptimizer(Meeting, references, ranks=()).step(context_id)
        assert not any(reference.to_here().any() for reference in references)

    group(drive, size=3)


def descend(reference, steps):
    optimizer = DistributedOptimizer(optim.SGD, [reference], lr=1.0)
    for _ in range(steps):
        with autograd.context() as context_id:
            autograd.backward(context_id, [reference.to_here().sum() * rpc.get_worker_info().id])
            optimizer.step(context_id)


def test_two_trainers_lose_no_step(group):
    def drive():
        parameter = nn.Parameter(torch.zeros(100_000))
        runs = [rpc.rpc_async(rank, descend, (rpc.RRef(parameter), 50)) for rank in (1, 2)]
        torch.futures.wait_all(runs)
        assert parameter.unique().tolist() == [-150]

    group(drive, size=3)


def times(reference, x):
    return (reference.local_value() * x).sum()


def test_another_trainers_step_leaves_an_open_graph_exact(group):
    def drive():
        reference = rpc.remote(1, weight, (0,))
        DistributedOptimizer(optim.SGD, [reference])
        x = torch.ones(3, 3, requires_grad=True)
        with autograd.context() as context_id:
            loss = rpc.rpc_sync(1, times, (reference, x))
            outside_the_context(rpc.rpc_sync, 2, descend, (reference, 1))
            autograd.backward(context_id, [loss])
            assert torch.equal(autograd.get_gradients(context_id)[x], weight(0))
        assert torch.equal(reference.to_here(), weight(0) - 2)

    group(drive, size=3)


def step_with(optimizer, reference):
    with autograd.context() as context_id:
        autograd.backward(context_id, [reference.to_here().sum()])
        optimizer.step(context_id)


def test_it_travels_in_a_call(group):
    def drive():
        parameter = weight(0)
        optimizer = DistributedOptimizer(optim.SGD, [rpc.RRef(parameter)], lr=4.0)
        lr_scheduler.ConstantLR(optimizer, factor=0.5)
        rpc.rpc_sync(1, step_with, (optimizer, rpc.RRef(parameter)))
        assert torch.equal(parameter, weight(0) - 2)

    group(drive)


def test_hooks_on_an_owners_optimizer_run(group):
    def drive():
        reference, calls = rpc.RRef(weight(0)), []
        optimizer = DistributedOptimizer(optim.SGD, [reference], lr=1.0)
        own = optimizer.remote_optimizers[0].local_value().optim
        for register in (
            own.register_step_pre_hook,
            own.register_step_post_hook,
            register_optimizer_step_pre_hook,
            register_optimizer_step_post_hook,
        ):
            with register(lambda *_: calls.append(1)):
                step_with(optimizer, reference)
        assert len(calls) == 4

    group(drive, size=1)


def test_mistakes_are_named(group):
    def drive():
        reference = rpc.remote(1, weight, (0,))
        with pytest.raises(TypeError, match="takes RRefs to parameters, and got a Parameter"):
            DistributedOptimizer(optim.SGD, [weight(0)])
        with pytest.raises(TypeError, match="parameter 1 refers to a Linear"):
            DistributedOptimizer(optim.SGD, [reference, rpc.remote(1, nn.Linear, (1, 1))])
        with pytest.raises(ValueError, match='needs a "params" entry'):
            DistributedOptimizer(optim.SGD, [{"lr": 1.0}])
        with pytest.raises(ValueError, match="Invalid learning rate"):
            DistributedOptimizer(optim.SGD, [reference], lr=-1.0)
        with pytest.raises(TypeError, match="LBFGS needs a closure"):
            DistributedOptimizer(optim.LBFGS, [reference])
        optimizer = DistributedOptimizer(optim.SGD, [reference])
        with pytest.raises(NotImplementedError, match="groups are fixed"):
            optimizer.add_param_group({"params": [reference]})
        with pytest.raises(NotImplementedError, match="no hooks"):
            optimizer.register_step_pre_hook(print)
        with autograd.context() as closed:
            pass
        with pytest.raises(RuntimeError, match=str(closed)):
            optimizer.step(closed)

    group(drive)


def test_torchs_own_classes_do_not_load_the_compiler():
    program = """if True:
        import sys, torch, gradwire.checkpoint
        from gradwire.optim import _unwrapped
        weight = torch.ones(1, requires_grad=True)
        weight.grad = torch.ones(1)
        optimizer = _unwrapped.construct(torch.optim.AdamW, [weight])
        _unwrapped.step(optimizer)
        state = _unwrapped.method(optimizer, "state_dict")()
        _unwrapped.method(optimizer, "load_state_dict")(state)
        assert weight < 1 and "torch._dynamo" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


def train_layers(module, steps):
    optimizer = DistributedOptimizer(optim.Adam, module.remote_parameters())
    for _ in range(steps):
        with autograd.context() as context_id:
            autograd.backward(context_id, [module(torch.ones(2, 8, requires_grad=True)).sum()])
            optimizer.step(context_id)
    return int(optimizer.state_dict()["state"][0]["step"])


def layers():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)))


def test_steps_overlap_other_trainers_passes(group):
    def drive():
        module = RemoteModule("w0", layers)
        runs = [rpc.rpc_async(rank, train_layers, (module, 60)) for rank in (1, 2, 3)]
        assert torch.futures.wait_all(runs) == [60] * 3

    group(drive, size=4)


def test_a_graph_outside_any_context_still_notices_a_step(group):
    def drive():
        parameter = weight(0)
        optimizer = DistributedOptimizer(optim.SGD, [rpc.RRef(parameter)])
        loss = parameter.square().sum()
        step_with(optimizer, rpc.RRef(parameter))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    group(drive, size=1)
