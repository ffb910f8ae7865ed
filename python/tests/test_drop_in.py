"""Programs that know only torch."""

import sys

import pytest

PROGRAM = """
    import os, sys
    import torch
    import torch.distributed.autograd as dist_autograd
    import torch.distributed.rpc as rpc
    from torch.distributed.nn import RemoteModule
    from torch.distributed.optim import DistributedOptimizer

    def served_by():
        return rpc.rpc_sync.__module__

    def run(rank):
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
        if rank == 0:
            layer = RemoteModule("w1/cpu", torch.nn.Linear, (1, 1))
            optimizer = DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=0.25)
            with dist_autograd.context() as context:
                dist_autograd.backward(context, [(layer.forward(torch.ones(1)) - 5).square()])
                optimizer.step(context)
            print(rpc.rpc_sync("w1", served_by), round(layer.forward(torch.ones(1)).item(), 3))
        rpc.shutdown()

    if __name__ == "__main__":
        if sys.argv[1:]:
            torch.multiprocessing.start_processes(run, nprocs=2, start_method=sys.argv[1])
        else:
            run(int(os.environ.get("RANK") or os.environ["GRADWIRE_RANK"]))
"""


def assert_ran_on_gradwire(ended):
    assert ended.returncode == 0 and ended.stdout.endswith("gradwire.rpc.api 5.0\n"), ended.stderr


@pytest.fixture
def meeting(port):
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_a_script_and_its_children_run_on_gradwire(script, meeting, start):
    assert_ran_on_gradwire(script(PROGRAM, "-m", "gradwire", arguments=[start], **meeting))


def test_one_import_does_the_same_even_after_torch(script, meeting):
    program = "\n    import torch.distributed.optim, gradwire.drop_in" + PROGRAM
    assert_ran_on_gradwire(script(program, arguments=["spawn"], **meeting))


@pytest.mark.parametrize("is_outside", [True, False])
def test_it_holds_under_torchrun(script, port, is_outside):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    launch = ["-m", "gradwire", *torchrun] if is_outside else [*torchrun, "-m", "gradwire"]
    assert_ran_on_gradwire(script(PROGRAM, *launch))


def test_it_holds_under_gradwire_run(script):
    launch = ["-m", "gradwire._command", "run", "-n", "2", "--", sys.executable, "-m", "gradwire"]
    assert_ran_on_gradwire(script(PROGRAM, *launch))


def test_it_holds_on_a_torch_without_these_modules(script, meeting):
    removal = """
    import importlib.machinery, sys, torch

    REMOVED = ("distributed.rpc", "distributed.autograd", "_C._distributed_rpc")
    REMOVED = (*REMOVED, "distributed.nn.api", "distributed.optim.optimizer")
    REMOVED = tuple(f"torch.{name}" for name in REMOVED)
    for name in [name for name in sys.modules if name.startswith(REMOVED)]:
        parent, _, child = name.rpartition(".")
        vars(sys.modules.get(parent, sys)).pop(child, None)
        del sys.modules[name]
    del torch._C._rpc_init
    find = importlib.machinery.PathFinder.find_spec
    importlib.machinery.PathFinder.find_spec = lambda name, *rest: (
        None if name.startswith(REMOVED) else find(name, *rest)
    )
    import gradwire.drop_in
    """
    assert_ran_on_gradwire(script(removal + PROGRAM, arguments=["fork"], **meeting))


def test_the_rest_of_torch_stays_and_is_not_imported_early(script):
    program = """
        import sys
        print("torch" in sys.modules, sys.argv[1:], __name__)
        import torch.distributed.nn as nn, torch.distributed.optim as optim
        from torch.distributed.rpc.api import AllGatherStates, _all_gather, _require_initialized
        from torch._C._distributed_rpc import TensorPipeAgent, _get_current_rpc_agent
        for it in nn.all_reduce, nn.RemoteModule, optim.ZeroRedundancyOptimizer, TensorPipeAgent:
            print(it.__module__.split(".")[0], end=" ")
        sys.exit(7)
    """
    ended = script(program, "-m", "gradwire", arguments=["-h"])
    expected = "False ['-h'] __main__\ntorch gradwire torch gradwire "
    assert (ended.returncode, ended.stdout) == (7, expected), ended.stderr
