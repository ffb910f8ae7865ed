"""Collective operations on torch's tensors."""

import signal
import threading

import pytest
import torch
import torch.distributed as dist
from support import counts, eventually
from torch.testing import assert_close

from gradwire import collectives, rpc
from gradwire.collectives import ReduceOp, functional

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
REDUCTIONS = {
    ReduceOp.SUM: lambda all: all.sum(0),
    ReduceOp.AVG: lambda all: all.double().mean(0),
    ReduceOp.MIN: lambda all: all.amin(0),
    ReduceOp.MAX: lambda all: all.amax(0),
}


def own_rank():
    return rpc.get_worker_info().id


def inputs(members, dtype, rows=6):
    """Small multiples of 6, whose sums and means are exact in every type."""
    random = torch.Generator().manual_seed(rows)
    return (torch.randint(7, (members, rows, 4), generator=random) * 6).to(dtype)


def plain(tensor):
    return tensor.clone()


def transposed(tensor):
    return tensor.t().contiguous().t()


def with_gaps(tensor):
    return tensor.repeat_interleave(2, 1)[:, ::2]


def check_all(every, lay_out, group=None, reductions=REDUCTIONS):
    position, size = collectives.get_rank(group), collectives.get_world_size(group)
    own = every[position]

    def check(operation, expected, *arguments, **options):
        output = lay_out(torch.zeros_like(expected) if arguments else own)
        sent = [lay_out(it) for it in arguments]
        assert operation(output, *sent, group=group, **options) is None
        assert torch.equal(output, expected), (operation, options, own.dtype)
        assert all(map(torch.equal, sent, arguments))

    for op, reduce in reductions.items():
        reduced = reduce(every).to(own.dtype)
        check(collectives.all_reduce, reduced, op=op)
        check(collectives.reduce_scatter_tensor, reduced.chunk(size)[position], own, op=op)
    check(collectives.broadcast, every[-1], src=group.ranks[-1] if group else size - 1)
    check(collectives.all_gather_into_tensor, every.flatten(0, 1), own)
    check(collectives.all_to_all_single, every.chunk(size, 1)[position].flatten(0, 1), own)


def test_every_operation_on_every_type_and_layout(group):
    def drive():
        for lay_out in plain, transposed, with_gaps:
            for dtype in FLOATS + INTEGERS:
                check_all(inputs(3, dtype), lay_out)
            check_all(inputs(3, torch.complex64) * 1j, lay_out, None, {dist.ReduceOp.SUM: sum})
            check_all(inputs(3, torch.bool), lay_out, None, {dist.ReduceOp.MAX: lambda x: x.any(0)})
        check_all(inputs(3, torch.uint32), plain, None, {ReduceOp.SUM: lambda x: x.long().sum(0)})
        check_all(inputs(3, torch.float32, rows=90_000), plain)
        collectives.all_reduce(torch.empty(0, 2))
        collectives.all_reduce(scalar := torch.tensor(2.0, requires_grad=True))
        collectives.all_reduce(lazy := torch.tensor([1j]).conj())
        assert (scalar.item(), lazy.item()) == (6, -3j)

    group(drive, size=3, everywhere=True)


def test_lists_and_an_input_inside_the_output(group):
    def drive():
        rank, every = own_rank(), inputs(2, torch.float32, rows=100_000)
        own, halves = every[rank], every.chunk(2, 1)[rank]
        collectives.all_gather(outputs := [torch.empty_like(own) for _ in every], own)
        assert_close(outputs, list(every))
        collectives.all_to_all(outputs := [torch.empty_like(it) for it in halves], own.chunk(2))
        assert_close(outputs, list(halves))
        collectives.reduce_scatter(output := torch.empty_like(halves[0]), own.chunk(2))
        assert_close(output, halves.sum(0))

        (whole := torch.zeros_like(every))[rank] = own
        collectives.all_gather_single(whole, whole[rank])
        assert_close(whole, every)
        collectives.all_to_all_single(both := own.clone(), both)
        assert_close(both, halves.flatten(0, 1))

    group(drive, everywhere=True)


def test_writing_in_place_is_known_to_autograd(group):
    def drive():
        result = torch.ones(2, requires_grad=True).exp()
        collectives.all_reduce(result)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
        with torch.inference_mode():
            inferred = torch.ones(2, 2)
        collectives.all_reduce(inferred)
        collectives.all_reduce(inferred.t())
        assert inferred.unique().item() == 4

    group(drive, everywhere=True)


def test_subgroups_need_nothing_of_the_others(group):
    def drive():
        ends = collectives.new_group([2, 0])
        assert (ends.ranks, ends.rank()) == ([0, 2], [0, -1, 1][own_rank()])
        if own_rank() == 1:
            with pytest.raises(ValueError, match="rank 1 is not a member"):
                collectives.barrier(ends)
        else:
            check_all(inputs(2, torch.float32), plain, ends)
        check_all(inputs(1, torch.int64), plain, collectives.new_group([own_rank()]))
        collectives.barrier()

    group(drive, size=3, everywhere=True)


def test_operations_run_beside_the_program(group):
    def drive():
        first, second, third = torch.ones(300_000), torch.ones(2, 3).t(), torch.ones(1)
        apart = collectives.new_group(name="apart")
        if own_rank() == 1:
            collectives.barrier(apart)
        works = [collectives.all_reduce(it, async_op=True) for it in (first, second)]
        collectives.all_reduce(third, async_op=True)
        if own_rank() == 0:
            assert not works[0].is_completed()
            collectives.barrier(apart)
        eventually(lambda: works[0].is_completed() and third == 2)
        assert all(work.wait() for work in reversed(works))
        assert first.unique() == second.unique() == 2

    group(drive, everywhere=True)


def test_members_that_disagree_are_told_how(group):
    def drive():
        rank = own_rank()
        for words, tensor, options in [
            ("size", torch.ones(2 + rank), {}),
            ("type", torch.ones(2, dtype=FLOATS[2 + rank]), {}),
            ("operation", torch.ones(2), {"op": [ReduceOp.SUM, ReduceOp.MIN][rank]}),
        ]:
            with pytest.raises(rpc.RpcError, match=f"disagree on the {words}"):
                collectives.all_reduce(tensor, **options)
            assert tensor.unique() == 1
        with pytest.raises(rpc.RpcError, match="disagree on the root"):
            collectives.broadcast(torch.ones(1), rank)
        with pytest.raises(rpc.RpcError, match="output is 3, and must be 2"):
            collectives.all_gather_single(torch.ones(2 + rank), torch.ones(1))

    group(drive, everywhere=True)


def test_a_mistake_is_named_and_fails_the_operation_for_all(group):
    one, reduce = torch.ones(2), collectives.all_reduce
    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    mistakes = {
        "a float is none": lambda: reduce(1.0),
        "dense tensors": lambda: reduce(one.to_sparse()),
        "cannot be .*PRODUCT": lambda: reduce(one, dist.ReduceOp.PRODUCT),
        "torch.bool have no SUM": lambda: reduce(one.bool()),
        "has been expanded": lambda: reduce(one.expand(2, 2)),
        "storage has been freed": lambda: reduce(freed),
        "not aligned": lambda: reduce(torch.frombuffer(bytearray(9), dtype=one.dtype, offset=1)),
        "`src` is 2": lambda: collectives.broadcast(one, 2),
        "one type": lambda: collectives.all_to_all_single(one, one.int()),
        "needs one for each": lambda: collectives.all_gather([one], one),
        "of one size": lambda: collectives.all_gather([one, one[:1]], one),
        "cannot cut dimension 0": lambda: functional.all_to_all(torch.ones(3).int()),
    }

    def drive():
        for words, mistake in mistakes.items():
            if own_rank() == 0:
                with pytest.raises((TypeError, ValueError), match=words):
                    mistake()
            else:
                with pytest.raises(rpc.RpcError, match=r"`w0`.* has given the operation up"):
                    reduce(one)
        for words, ranks in ("each once", [0, 0]), ("some ranks", []), (r"ranks \[-1\]", [-1]):
            with pytest.raises(ValueError, match=words):
                collectives.new_group(ranks)
        reduce(total := torch.ones(1))
        assert total == 2

    group(drive, everywhere=True)


def test_ctrl_c_and_a_timeout_end_a_wait_in_which_other_threads_run(group):
    def waiting_on_w1():
        return rpc.rpc_sync("w1", counts)["collectives.early_bytes"]

    def interrupt():
        eventually(waiting_on_w1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def drive():
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            collectives.all_reduce(torch.ones(1))
        # Until w1 has heard of that, it has all that it needs to finish.
        eventually(lambda: not waiting_on_w1())
        with pytest.raises(rpc.RpcError, match=r"`w0`.* has given the operation up"):
            rpc.rpc_sync("w1", collectives.all_reduce, (torch.ones(1),))
        with pytest.raises(rpc.RpcError, match=r"timed out.*waited for `w1`") as raised:
            collectives.barrier(collectives.new_group(timeout=0.05))
        assert raised.value.kind == "Timeout"

    group(drive)


def test_gradients_are_those_of_the_sum_of_all_losses(group):
    def parts(tensor):
        return tensor.chunk(3, 1)

    # Each with what it gives all members, from all their inputs.
    cases = [
        (lambda x: functional.broadcast(x, 1), lambda all: [all[1]] * 3),
        (lambda x: functional.all_gather(x, -1), lambda all: [torch.cat([*all], 1)] * 3),
        (
            lambda x: functional.all_to_all(x, 1),
            lambda all: [torch.cat(it, 1) for it in zip(*map(parts, all), strict=True)],
        ),
    ]
    for op, reduce in REDUCTIONS.items():
        cases += [
            (lambda x, op=op: functional.all_reduce(x, op), lambda all, f=reduce: [f(all)] * 3),
            (
                lambda x, op=op: functional.reduce_scatter(x, op, 1),
                lambda all, f=reduce: parts(f(all)),
            ),
        ]

    def loss(output, rank):
        return (output / 20 + torch.arange(output.numel()).view_as(output) + rank).sin().sum()

    def two_orders(loss, input):
        (first,) = torch.autograd.grad(loss, input, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), input)

    def drive():
        rank, every = own_rank(), inputs(3, torch.float64).mT.requires_grad_()
        for shared, alone in cases:
            output, expected = shared(own := every[rank].detach().requires_grad_()), alone(every)
            assert_close(output, expected[rank])
            gradients = two_orders(sum(map(loss, expected, range(3))), every)
            assert_close(two_orders(loss(output, rank), own), [it[rank] for it in gradients])

        # Only the source's tensor needs a gradient.
        functional.broadcast(own := torch.ones(1, requires_grad=rank == 0), 0).sum().backward()
        assert own.grad == (3 if rank == 0 else None)
        assert not functional.all_reduce(torch.ones(1)).requires_grad

    group(drive, size=3, everywhere=True)
