import os
import signal
import weakref

import pytest
import torch
from support import block, counts, echo, eventually

from gradwire import autograd, rpc

ENDINGS = pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=str)


@ENDINGS
def test_a_killed_or_frozen_worker_is_named_by_all_that_wait_for_it(group, ending):
    def drive():
        victim, x = rpc.rpc_sync("w1", os.getpid), torch.ones(1, requires_grad=True)
        value = rpc.remote("w1", echo, (1,))
        with autograd.context() as context:
            loss = rpc.rpc_sync("w1", torch.sum, (x,))
            waiting = rpc.rpc_async("w1", block)
            os.kill(victim, ending)
            for wait in waiting.wait, value.to_here, lambda: autograd.backward(context, [loss]):
                with pytest.raises(RuntimeError, match="`w1`"):
                    wait()
        assert rpc.rpc_sync("w2", echo, (3,)) == 3

    group(drive, size=3, doomed=[1], rpc_timeout=0, silence_limit=2)


kept, activations = [], []


def activate(x):
    activations.append(weakref.ref(hidden := x * 2))
    return hidden.square()


class Value:
    pass


def make_value():
    activations.append(weakref.ref(value := Value()))
    return value


def leave_things_on_w0():
    kept.extend([context := autograd.context(), rpc.remote("w0", make_value)])
    context.__enter__()
    kept.append(rpc.rpc_sync("w0", activate, (torch.ones(2, requires_grad=True),)))
    kept[1].to_here()
    return os.getpid()


@ENDINGS
def test_its_contexts_and_references_are_freed(group, ending):
    def drive():
        def held():
            alive = sum(activation() is not None for activation in activations)
            return counts()["gradient_contexts"], counts()["references.owned"], alive

        victim = rpc.rpc_sync("w1", leave_things_on_w0)
        assert held() == (1, 1, 2)
        os.kill(victim, ending)
        eventually(lambda: held() == (0, 0, 0))

    group(drive, doomed=[1], silence_limit=2)


def test_shutdown_names_a_dead_worker_and_still_stops(forked, tmp_path):
    def worker(rank):
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{tmp_path}/store")
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        if rank == 1:
            block()
        os.kill(rpc.rpc_sync("w1", os.getpid), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="`w1`"):
            rpc.shutdown()
        assert not rpc._is_current_rpc_agent_set()

    forked(worker, 2, doomed=[1])
