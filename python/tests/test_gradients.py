import asyncio
import random
import threading

import pytest
import torch
import torch.distributed as dist
from support import counts, echo, eventually, fail
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwire import autograd, rpc
from gradwire._torch import saved

WORKERS = ["w0", "w1", "w2"]
# Forked workers each have their own, and use only those under their name.
WEIGHTS = {
    name: [
        (torch.arange(4.0).double() * (rank + 1) + index).sin().requires_grad_()
        for index in range(3)
    ]
    for rank, name in enumerate(WORKERS)
}


def run_program(here, seed, depth, is_remote, inputs):
    """A random computation, in which some steps are calls, and some results are never used."""
    choose, values, pending = random.Random(seed), list(inputs), []

    def collect():
        while pending:
            values.extend(pending.pop(0)())

    for _ in range(choose.randint(3, 7)):
        a, b = choose.choice(values), choose.choice(values)
        match choose.randrange(7 if depth else 3):
            case 0:
                values.append((a * choose.choice(WEIGHTS[here])).tanh())
            case 1:
                values.append(a + b)
            case 2:
                values.append((a * b).sin())
            case 3:
                collect()
            case form:
                there = choose.choice(WORKERS)
                call = there, choose.getrandbits(32), depth - 1, is_remote, [a, b]
                pending.append(start(there, call, form, is_remote))
    collect()
    return [values[-1] + choose.choice(values), choose.choice(values)]


def start(there, call, form, is_remote):
    if not is_remote:
        return lambda: run_program(*call)
    if form == 4:
        result = rpc.rpc_sync(there, run_program, call)
        return lambda: result
    if form == 5:
        return rpc.remote(there, run_program, call).to_here
    return rpc.rpc_async(there, run_program, call).wait


def own_gradients(context):
    found = autograd.get_gradients(context)
    return [found.get(weight) for weight in WEIGHTS[rpc.get_worker_info().name]]


def test_random_graphs_give_the_gradients_of_one_process(group):
    def drive():
        weights, reached = [it for name in WORKERS for it in WEIGHTS[name]], 0
        for seed in range(120):

            def losses(is_remote, seed=seed):
                results = run_program("w0", seed, 3, is_remote, WEIGHTS["w0"][:2])
                return [result.sum() for result in results[: 1 + seed % 2]]

            expected = torch.autograd.grad(sum(losses(False)), weights, allow_unused=True)
            with autograd.context() as context:
                autograd.backward(context, losses(True))
                found = [it for to in WORKERS for it in rpc.rpc_sync(to, own_gradients, (context,))]
            torch.testing.assert_close(found, [*expected], msg=f"seed {seed}")
            reached += any(it is not None for it in found[3:])
        assert reached > 30, reached
        assert all(weight.grad is None for weight in weights)

    group(drive, size=3)


def fail_with(_):
    fail()


class Broken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, _):
        fail()


def broken(x):
    return Broken.apply(x)


def test_unused_and_failed_calls_do_no_harm(group):
    def drive():
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        with autograd.context() as context:
            hidden = x * 3
            rpc.rpc_sync("w1", torch.exp, (hidden,))
            with pytest.raises(ValueError, match="on purpose"):
                rpc.rpc_sync("w1", fail_with, (hidden,))
            with pytest.raises(RuntimeError, match=r"`w1`[^\n]*on purpose"):
                autograd.backward(context, [rpc.rpc_sync("w1", broken, (x,)).sum()])
            loss = (rpc.rpc_sync("w1", torch.square, (hidden,)) + hidden).sum()
            autograd.backward(context, [loss])
            assert autograd.get_gradients(context)[x].tolist() == [21, 39]
        eventually(lambda: rpc.rpc_sync("w1", counts)["gradient_contexts"] == 0)

    group(drive)


def test_a_local_pass_does_not_stop_at_a_call_in_silence(group):
    def drive():
        with autograd.context(), pytest.raises(RuntimeError, match="came from another worker"):
            rpc.rpc_sync("w1", torch.sum, (torch.ones(1, requires_grad=True),)).backward()

    group(drive)


def test_a_second_pass_needs_retain_graph(group):
    def drive():
        x = torch.ones(2, requires_grad=True)
        with autograd.context() as context:
            loss = rpc.rpc_sync("w1", torch.square, (x * 2,)).sum()
            autograd.backward(context, [loss], retain_graph=True)
            autograd.backward(context, [loss])
            assert autograd.get_gradients(context)[x].tolist() == [16, 16]
            with pytest.raises(RuntimeError, match="retain_graph"):
                autograd.backward(context, [loss])

    group(drive)


def test_hooks_see_whole_gradients_and_results_may_change_in_place(group):
    def drive():
        x, seen = torch.tensor([-1.0, 2.0], requires_grad=True), []
        x.register_hook(lambda gradient: seen.append(gradient.tolist()))
        with autograd.context() as context:
            first, second = (rpc.rpc_sync("w1", echo, (x,)) for _ in range(2))
            autograd.backward(context, [(first.relu_() + 2 * second + x).sum()])
            assert seen == [[3, 4]] == [autograd.get_gradients(context)[x].tolist()]

    group(drive)


def test_each_gradient_is_a_tensor_of_its_own(group):
    def drive():
        a, b = (torch.zeros(2, requires_grad=True) for _ in range(2))
        with autograd.context() as context:
            autograd.backward(context, [((a + b) * torch.ones(2)).sum()])
            autograd.get_gradients(context)[a].mul_(5)
            assert [autograd.get_gradients(context)[it].tolist() for it in (a, b)] == [
                [5, 5],
                [1, 1],
            ]

    group(drive, size=1)


def look_up(table, rows):
    return nn.functional.embedding(rows, table, sparse=True)


def test_a_sparse_gradient_crosses_and_adds_to_a_dense_one(group):
    def drive():
        table, rows = torch.zeros(4, 1, requires_grad=True), torch.tensor([1, 1, 3])
        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync("w1", look_up, (table, rows)).sum()])
            assert autograd.get_gradients(context)[table].is_sparse
            autograd.backward(context, [table.sum()])
            assert autograd.get_gradients(context)[table].view(-1).tolist() == [1, 3, 1, 2]

    group(drive)


def test_a_call_may_be_inside_a_checkpoint(group):
    def drive():
        def block(x):
            return rpc.rpc_sync("w1", torch.square, (x * x,)).pow(2)

        x = torch.tensor(2.0, requires_grad=True)
        with autograd.context() as context:
            autograd.backward(context, [checkpoint(block, x, use_reentrant=False)])
            assert autograd.get_gradients(context)[x] == 8 * 2**7

    group(drive)


def deep(x):
    for _ in range(120_000):
        x = x + 1
    return x


def test_a_deep_graph_is_swept_and_freed(group):
    def drive():
        x = torch.zeros((), requires_grad=True)
        with autograd.context() as context:
            rpc.rpc_sync("w1", deep, (x,))
            autograd.backward(context, [deep(rpc.rpc_sync("w1", deep, (x,)))])
            assert autograd.get_gradients(context)[x] == 1

    group(drive)


async def square_elsewhere(x):
    return await rpc.rpc_async("w0", torch.square, (x * 1,))


def test_tasks_callbacks_and_async_handlers_keep_their_own_contexts(group):
    async def step(value):
        x = torch.tensor(value, requires_grad=True)
        with autograd.context() as context:
            first = rpc.rpc_async("w1", square_elsewhere, (x,))
            loss = await first.then(lambda done: rpc.rpc_sync("w1", torch.neg, (done.value(),)))
            await asyncio.to_thread(autograd.backward, context, [loss])
            return autograd.get_gradients(context)[x].item()

    async def main():
        assert await asyncio.gather(*map(step, [1.0, 2.0, 3.0])) == [-2, -4, -6]

    group(lambda: asyncio.run(main()))


def test_a_graph_keeps_the_weights_of_its_forward_pass_but_no_other_change(group):
    def drive():
        weight, x = (
            torch.full((2, 2), 3.0, requires_grad=True),
            torch.ones(1, 2, requires_grad=True),
        )
        saved.protect([weight])

        def step():
            with saved.updating([weight]), torch.no_grad():
                weight.zero_()

        with autograd.context() as context:
            loss = nn.functional.linear(x, weight).sum()
            (other := threading.Thread(target=step)).start()
            other.join()
            autograd.backward(context, [loss])
            assert autograd.get_gradients(context)[x].tolist() == [[6, 6]]
            spoilt = x.exp()
            spoilt.add_(1)
            with pytest.raises(RuntimeError, match="inplace"):
                autograd.backward(context, [spoilt.sum()])

    group(drive, size=1)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(1) for _ in range(2))

    def forward(self, x, branch):
        return x * self.weights[branch]


def test_ddp_averages_in_a_context_with_unused_parameters_and_no_sync(group, tmp_path):
    def drive():
        rank = rpc.get_worker_info().id
        dist.init_process_group("gloo", f"file://{tmp_path}/gloo", rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(Branches(), find_unused_parameters=True)

        def one_pass(context):
            output = model(torch.tensor([rank + 1.0]), rank)
            autograd.backward(context, [rpc.rpc_sync(1 - rank, torch.sum, (output,))])

        with autograd.context() as context:
            with model.no_sync():
                one_pass(context)
            one_pass(context)
            gradients = autograd.get_gradients(context)
        assert [gradients[weight].item() for weight in model.parameters()] == [1, 2]
        assert all(weight.grad is None for weight in model.parameters())

    group(drive, everywhere=True)
