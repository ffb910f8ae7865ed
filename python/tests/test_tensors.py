import os
import signal

import pytest
import torch
from support import echo
from torch import nn

from gradwire import autograd, rpc
from gradwire._torch import agent

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = {it for it in vars(torch).values() if isinstance(it, torch.dtype)} - QUANTIZED


def echoed(value, to="w1"):
    return rpc.rpc_sync(to, echo, (value,))


def test_every_dtype_keeps_its_bits(group):
    def drive():
        for dtype in DTYPES:
            for count in 6, 6 << 14:
                bits = torch.randint(2 if dtype is torch.bool else 256, (count * dtype.itemsize,))
                sent = bits.to(torch.uint8).view(dtype).view(2, -1)
                for arrived in echoed(sent), echoed(sent, "w0"):
                    assert (arrived.dtype, arrived.shape) == (dtype, sent.shape)
                    assert torch.equal(arrived.view(torch.uint8), sent.view(torch.uint8)), dtype

    group(drive)


def test_strides_and_lazy_views_arrive(group):
    def drive():
        matrix, wide = torch.randn(4, 6), torch.randn(512, 512)
        complex_ = torch.randn(3, dtype=torch.complex64)
        images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
        for sent in matrix.t(), matrix[1:, ::2], matrix[0].expand(5, 6), wide.t(), images:
            assert torch.equal(arrived := echoed(sent), sent) and arrived.stride() == sent.stride()
        others = [
            *(complex_.conj(), complex_.conj().imag, torch._efficientzerotensor(3)),
            *(torch.tensor(2.5), torch.empty(0, 3), wide[:, 0]),
        ]
        for sent in others:
            assert torch.equal(echoed(sent), sent)
        assert echoed(wide[:, 0]).untyped_storage().nbytes() == 512 * 4
        first, second = echoed([matrix, matrix])
        assert first is second and first.add_(1) is not matrix
        assert echoed(torch.empty(2, device="meta")).is_meta

    group(drive)


def sparse_forms():
    dense = torch.randn(4, 6).relu()
    blocked = [dense.to_sparse_bsr((2, 3)), dense.to_sparse_bsc((2, 3))]
    repeated = torch.sparse_coo_tensor([[1, 1, 0]], torch.randn(3, 2), (3, 2))
    others = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()]
    return [*others, *blocked, repeated, torch.zeros(3, 3).to_sparse()]


def test_sparse_quantized_and_nested_tensors_arrive(group):
    def drive():
        for sent in sparse_forms():
            arrived = echoed(sent)
            assert (arrived.layout, arrived._nnz()) == (sent.layout, sent._nnz())
            assert torch.equal(arrived.to_dense(), sent.to_dense())
            assert not sent.is_sparse or arrived.is_coalesced() == sent.is_coalesced()
        nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
        assert [len(row) for row in echoed(nested).unbind()] == [2, 3]

    group(drive)


def squared_sum(tensor):
    return tensor.to_dense().abs().pow(2).sum()


class Tagged(torch.Tensor):
    pass


def test_gradients_come_back_to_every_kind_of_tensor(group):
    def drive():
        dense = [torch.randn(2, 3).to(it) for it in (torch.bfloat16, torch.float64, torch.cfloat)]
        kinds = [*dense, torch.randn(2, 3).t(), torch.randn(2).as_subclass(Tagged).detach()]
        for sent in [*kinds, nn.Parameter(torch.randn(2)), *sparse_forms()[:3]]:
            sent.requires_grad_()
            [expected] = torch.autograd.grad(squared_sum(sent), sent)
            with autograd.context() as context:
                autograd.backward(context, [rpc.rpc_sync("w1", squared_sum, (sent,))])
                gradient = autograd.get_gradients(context)[sent]
            assert torch.equal(gradient.to_dense(), expected.to_dense()), sent

    group(drive)


class SelfPickling(torch.Tensor):
    def __reduce_ex__(self, _):
        return tuple, ([self.as_subclass(torch.Tensor), "my way"],)


def test_subclasses_keep_their_type_and_attributes(group):
    def drive():
        tagged = torch.ones(2).as_subclass(Tagged)
        tagged.unit = "metres"
        arrived = echoed(tagged)
        assert (type(arrived), arrived.unit, arrived.tolist()) == (Tagged, "metres", [1, 1])
        assert echoed(torch.ones(1).as_subclass(SelfPickling)) == (1, "my way")
        parameter = echoed(nn.Parameter(torch.ones(2)))
        assert type(parameter) is nn.Parameter and parameter.requires_grad and parameter.is_leaf
        assert echoed(torch.ones(2, requires_grad=True) * 2).requires_grad
        with autograd.context():
            # A module is a copy, which its receiver can train.
            module = nn.Linear(2, 2)
            weight, module = echoed((module.weight, module))
            assert weight is module.weight and weight.is_leaf
        with torch.inference_mode():
            assert not echoed(parameter).is_inference()

    group(drive)


def test_a_tensor_may_be_resized_after_its_call_timed_out_on_the_way(group):
    def drive():
        callee, tensor = rpc.rpc_sync("w1", os.getpid), torch.ones(64 << 20)
        os.kill(callee, signal.SIGSTOP)
        with pytest.raises(RuntimeError, match="timeout"):
            rpc.rpc_sync("w1", echo, (tensor,), timeout=0.2)
        tensor.untyped_storage().resize_(0)
        os.kill(callee, signal.SIGCONT)
        assert echoed(torch.ones(1 << 20)).sum() == 1 << 20

    group(drive)


def test_a_view_of_freed_storage_is_refused_and_any_number_of_tensors_is_not(group):
    def drive():
        view = torch.ones(1000)[10:20]
        view.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed"):
            echoed(view)
        assert rpc.rpc_sync("w1", len, ([*torch.zeros(66_000)],)) == 66_000

    group(drive)


def test_device_maps_are_followed_both_ways(group):
    # The meta device stands in for an accelerator.
    def drive():
        if rpc.get_worker_info().id == 0:
            agent.device_maps["w1"] = {torch.device("cpu"): torch.device("meta")}
            assert rpc.rpc_sync("w1", getattr, (torch.ones(2), "is_meta"))
            place = agent.current().place
            assert place(torch.device("meta"), "w1", is_reply=True).type == "cpu"
            with pytest.raises(RuntimeError, match=r"cuda:1.*'w1'.*set_device_map"):
                place(torch.device("cuda:1"), "w1", is_reply=False)

    group(drive)


@pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")
def test_gpu_tensors_and_their_gradients_cross(script, tmp_path):
    program = f"""
        import torch
        from gradwire import autograd, rpc

        options = rpc.TensorPipeRpcBackendOptions(
            init_method="file://{tmp_path}/store", device_maps={{"w": {{0: 0}}}}
        )
        rpc.init_rpc("w", rank=0, world_size=1, rpc_backend_options=options)
        x = torch.arange(3.0, device="cuda", requires_grad=True)
        with autograd.context() as context:
            y = rpc.rpc_sync("w", torch.square, (x * 2,))
            autograd.backward(context, [y.sum()])
            print(y.device, autograd.get_gradients(context)[x].tolist())
        rpc.shutdown()
    """
    assert script(program).stdout == "cuda:0 [0.0, 8.0, 16.0]\n"
