"""Groups in which any member may die, leave or come back."""

import multiprocessing
import os
import pickle
import signal

import pytest
import torch
from support import eventually, join_elastic

from gradwire import collectives, rpc

fork = multiprocessing.get_context("fork")


def ranks():
    return [member.id for member in rpc.get_view().members]


def sum_of_ranks(group=None):
    collectives.all_reduce(total := torch.tensor(rpc.get_worker_info().id), group=group)
    return total.item()


def test_a_death_ends_an_operation_and_the_next_view_goes_on(forked, port):
    have_begun = fork.Barrier(3)

    def body(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        join_elastic(rank, 3, "env://")
        first, everyone = rpc.get_view(), collectives.new_group()
        assert [member.name for member in first.members] == ["w0", "w1", "w2"]
        assert sum_of_ranks() == 3
        work = collectives.barrier(async_op=True) if rank != 0 else None
        have_begun.wait()
        if rank == 0:
            signal.raise_signal(signal.SIGKILL)
        with pytest.raises(rpc.RpcError, match="`w0`"):
            work.wait()
        eventually(lambda: ranks() == [1, 2])
        assert rpc.get_view().number > first.number
        with pytest.raises(rpc.RpcError, match="`w0`"):
            sum_of_ranks(everyone)
        assert (collectives.get_rank(), sum_of_ranks()) == (rank - 1, 3)
        rpc.shutdown()

    forked(body, 3, doomed=[0])


def test_a_worker_joins_through_any_address_while_rank_0_is_away(forked, ports):
    url = "gradwire://" + ",".join(f"127.0.0.1:{port}" for port in ports(2))
    is_away = fork.Event()

    def body(rank):
        if rank == 5:
            is_away.wait()
        join_elastic(rank, 2, url)
        if rank == 1:
            eventually(lambda: ranks() == [1])
            is_away.set()
            eventually(lambda: ranks() == [1, 5])
        if rank != 0:
            assert sum_of_ranks() == 6
        rpc.shutdown()

    forked(lambda process: body([0, 1, 5][process]), 3)


def test_a_side_without_a_quorum_has_no_view(forked, port):
    have_joined = fork.Barrier(2)

    def body(rank):
        join_elastic(rank, 2, f"tcp://127.0.0.1:{port}", silence_limit=2)
        have_joined.wait()
        if rank == 0:
            signal.raise_signal(signal.SIGSTOP)
        with pytest.raises(rpc.NoQuorumError, match="quorum") as raised:
            eventually(lambda: not ranks())
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (type(copy), copy.kind) == (rpc.NoQuorumError, "NoQuorum")

    forked(body, 2, doomed=[0])


def test_mistakes_are_named(forked):
    def body(_):
        for words, rank, size, url, options in [
            ("cannot meet at file://", 0, 1, "file:///store", {}),
            ("founders' `world_size`", 0, None, "gradwire://127.0.0.1:0", {}),
            ("needs a `rank`", -1, 1, "gradwire://127.0.0.1:0", {}),
            ("nowhere", 0, 1, "gradwire://127.0.0.1:0,nowhere", {}),
            ("only for `elastic=True`", 0, 1, "gradwire://127.0.0.1:0,[::1]:0", {"elastic": False}),
            ("True or False", 0, 1, "gradwire://127.0.0.1:0", {"elastic": 3}),
        ]:
            with pytest.raises((TypeError, ValueError, rpc.RpcError), match=words):
                join_elastic(rank, size, url, **options)

    forked(body, 1)
