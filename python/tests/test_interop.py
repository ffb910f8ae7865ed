"""A Python worker beside the Rust one of `examples/python_peer.rs`."""

import os
import subprocess

import pytest
import torch

from gradwire import autograd, interop, rpc
from gradwire.interop import RemoteFn

WEIGHT = torch.tensor([1.0, 2.0, 3.0])


@pytest.fixture
def beside_rust(forked, port):
    def run(drive, loss=lambda output, factor: output.sin().sum() * factor):
        def worker(_):
            interop.serve("loss")(loss)
            options = rpc.TensorPipeRpcBackendOptions(init_method=f"gradwire://127.0.0.1:{port}")
            rpc.init_rpc("python", rank=0, world_size=2, rpc_backend_options=options)
            drive()
            rpc.shutdown()

        with subprocess.Popen([os.environ["GRADWIRE_TEST_PEER"], f"127.0.0.1:{port}"]) as peer:
            try:
                forked(worker, 1)
                assert peer.wait(60) == 0
            finally:
                peer.kill()

    return run


def test_one_pass_runs_through_torch_and_candle(beside_rust):
    def drive():
        x, weight = torch.tensor([0.1, 0.2, -0.3], requires_grad=True), WEIGHT.requires_grad_()

        def loss(scale):
            hidden = x.exp()
            return (scale(scale(hidden) * x) + hidden).square().sum()

        expected = torch.autograd.grad(loss(lambda it: (it * weight).tanh()), [x, weight])
        with autograd.context() as context:
            autograd.backward(
                context, [loss(lambda it: rpc.rpc_sync("rust", RemoteFn("scale"), (it,)))]
            )
            found = autograd.get_gradients(context)[x], rpc.rpc_sync("rust", RemoteFn("gradient"))
        torch.testing.assert_close(found, expected)

    beside_rust(drive)


def test_rust_calls_python_and_begins_the_pass(beside_rust):
    def drive():
        found = rpc.rpc_async("rust", RemoteFn("train")).wait()
        torch.testing.assert_close(found, WEIGHT * WEIGHT.square().cos())

    beside_rust(drive)


def test_structs_are_dicts_and_mistakes_are_named(beside_rust):
    def drive():
        def next_(**batch):
            return rpc.rpc_sync("rust", RemoteFn("next"), (batch,))

        matrix = torch.arange(6).view(2, 3).t()
        batch = next_(number=1, name=None, tensors=[matrix, matrix])
        first, second = batch.pop("tensors")
        assert (
            batch == {"number": 2, "name": None} and first is second and torch.equal(first, matrix)
        )
        with pytest.raises(RuntimeError, match="missing field `number`"):
            next_(tensors=[])
        with pytest.raises(RuntimeError, match="candle has no element type Bool"):
            next_(number=1, tensors=[matrix.bool()])
        with pytest.raises(TypeError, match="`set` cannot be sent to Rust"):
            next_(number={1})
        with pytest.raises(RuntimeError, match="no function"):
            rpc.rpc_sync("rust", print)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            rpc.rpc_sync("rust", RemoteFn("train"))

    beside_rust(drive, loss=lambda output, factor: 1 / 0)
