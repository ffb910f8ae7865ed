"""RemoteModule, where it goes beyond what torch's own tests check."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule
from gradwire.optim import DistributedOptimizer


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 3)


def name_of(rank):
    return rpc.get_worker_info(rank).name


class Reporter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, *args, **kwargs):
        return rpc.get_worker_info().id, self.training, args, kwargs


class Devices(Reporter):
    def forward(self, plain, *, nested):
        return [each.device.type for each in (self.weight, plain, nested["list"][0])]


class Nested(nn.Module):
    """A local layer, and then one on worker 2."""

    def __init__(self):
        super().__init__()
        self.near = linear(1)
        self.far = RemoteModule("rank:2", linear, (2,))

    def forward(self, x):
        return self.far(self.near(x))


def test_modules_nested_over_workers_train_as_one(group):
    def drive():
        model, twin, x = (
            RemoteModule("rank:1", Nested),
            nn.Sequential(linear(1), linear(2)),
            torch.eye(3),
        )
        assert model.remote_parameters(recurse=False) == []
        optimizer = DistributedOptimizer(torch.optim.SGD, model.remote_parameters(), lr=0.1)
        with autograd.context() as context_id:
            autograd.backward(context_id, [model.forward_async(x).wait().square().sum()])
            optimizer.step(context_id)
        twin(x).square().sum().backward()
        torch.optim.SGD(twin.parameters(), lr=0.1).step()
        assert torch.equal(model(x), twin(x))

    group(drive, size=3)


def test_each_form_of_address(group):
    def drive():
        for address, rank in [
            (f"{name_of(1)}/cpu", 1),
            (name_of(1), 1),
            ("rank:1/cpu", 1),
            ("rank:0", 0),
            ("cpu", 0),
        ]:
            assert RemoteModule(address, Reporter)()[0] == rank, address
        for address in "", "/", "/cpu", "a/cpu/cpu", "rank:x/cpu", "a:1/cpu":
            with pytest.raises(ValueError, match="Could not parse remote_device"):
                RemoteModule(address, Reporter)
        with pytest.raises(RuntimeError, match="abacus"):
            RemoteModule("rank:1/abacus", Reporter)

    group(drive)


def test_any_keyword_reaches_the_module(group):
    def drive():
        keywords = {"device": 1, "target": 2, "timeout": 3, "args": 4}
        assert RemoteModule("rank:1", Reporter)(0, **keywords)[2:] == ((0,), keywords)

    group(drive)


def test_inputs_move_to_the_modules_device(group):
    def drive():
        module = RemoteModule("rank:1/meta", Devices)
        assert module(torch.ones(1), nested={"list": [torch.ones(1)]}) == ["meta"] * 3

    group(drive)


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
def test_outputs_come_back_from_a_gpu(group):
    def drive():
        output = RemoteModule("rank:1/cuda:0", linear, (0,))(torch.eye(3))
        torch.testing.assert_close(output, linear(0)(torch.eye(3)))

    group(drive)


def test_a_parent_sets_the_mode(group):
    def drive():
        module = RemoteModule("rank:1", Reporter)
        parent = nn.Sequential(module)
        assert module.train(False) is module
        assert (module()[1], module.training) == (False, False)
        parent.train()
        assert module()[1] is True
        parent.eval()
        assert module()[1] is False
        assert "RemoteModule('rank:1/cpu')" in repr(parent)

    group(drive)


def hooked():
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, output: output + 1)
    return module


def test_the_modules_own_hooks_run(group):
    def drive():
        assert RemoteModule("rank:1", hooked)(1) == 2

    group(drive)


def use_as_child(module):
    return nn.Sequential(module).eval()(5), module


def test_it_travels_in_calls_and_nowhere_else(group):
    def drive():
        module = RemoteModule("rank:1", Reporter)
        output, returned = rpc.rpc_sync(2, use_as_child, (module,))
        assert output == returned(5) == module(5) == (1, False, (5,), {})
        for refused in pickle.dumps, copy.deepcopy:
            with pytest.raises(RuntimeError, match="only be pickled when using RPC"):
                refused(module)

    group(drive, size=3)


def test_it_can_stand_for_an_existing_module(group):
    def drive():
        module = linear(0)
        stand_in = RemoteModule.init_from_module_rref(name_of(0), rpc.RRef(module))
        assert stand_in.get_module_rref().local_value() is module
        assert torch.equal(rpc.rpc_sync(1, stand_in, (torch.eye(3),)), module(torch.eye(3)))
        with pytest.raises(TypeError, match="must be an RRef, not a Linear"):
            RemoteModule.init_from_module_rref(name_of(0), module)

    group(drive)


FREED = threading.Event()


def watched():
    module = nn.Identity()
    weakref.finalize(module, FREED.set)
    return module


def wait_until_freed():
    return FREED.wait(30)


def test_dropping_it_frees_the_module_without_the_collector(group):
    def drive():
        gc.disable()
        assert RemoteModule("rank:1", watched)(1) == 1
        assert rpc.rpc_sync(1, wait_until_freed)

    group(drive)


def test_mistakes_are_named(group):
    def drive():
        with pytest.raises(ValueError, match=r"instance of <class nn\.Module>, and got a dict"):
            RemoteModule("rank:1", dict)()
        with pytest.raises(ValueError, match=r"gradwire\.checkpoint\.state_dict"):
            nn.Sequential(RemoteModule("rank:1", Reporter)).state_dict()

    group(drive)
