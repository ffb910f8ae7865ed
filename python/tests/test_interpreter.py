"""Being a guest in the interpreter: signals, its exit, forks and memory."""

import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import block, echo, open_gate

from gradwire import autograd, rpc


def interrupted(wait):
    """None of these waits would end by itself."""
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        wait()


class BlocksInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        block()
        return gradient


def blocks_in_backward(x):
    return BlocksInBackward.apply(x)


def test_ctrl_c_ends_every_wait(group):
    def drive():
        interrupted(lambda: rpc.rpc_sync("w1", block))
        interrupted(rpc.rpc_async("w1", block).wait)
        interrupted(rpc.rpc_async("w1", block).then(echo).wait)
        interrupted(lambda: torch.futures.wait_all([rpc.rpc_async("w1", block)]))
        interrupted(rpc.remote("w1", block).to_here)
        interrupted(rpc.remote("w0", block).local_value)
        with autograd.context() as context:
            x = torch.ones((), requires_grad=True)
            for loss in rpc.rpc_sync("w1", blocks_in_backward, (x,)), blocks_in_backward(x):
                interrupted(lambda loss=loss: autograd.backward(context, [loss]))
        open_gate()
        rpc.rpc_sync("w1", open_gate)

    group(drive, rpc_timeout=0)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("scheme", ["tcp", "file", "gradwire"])
def test_ctrl_c_ends_the_wait_for_the_group(forked, scheme, rank, port, tmp_path):
    place = f"{tmp_path}/store" if scheme == "file" else f"127.0.0.1:{port}"
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"{scheme}://{place}")
    forked(lambda _: interrupted(lambda: rpc.init_rpc("w", None, rank, 2, options)), 1)


def test_ctrl_c_ends_a_shutdown(forked, tmp_path):
    def worker(rank):
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{tmp_path}/store")
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        block() if rank else interrupted(rpc.shutdown)

    forked(worker, 2, doomed=[1])


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)"])
def test_a_script_may_end_without_shutdown_while_all_is_busy(script, ending):
    program = f"""
        import asyncio, os, sys, threading, time
        import torch
        from gradwire import autograd, rpc

        started = threading.Barrier(6)

        def compute():
            started.wait()
            while True:
                torch.ones(200, 200) @ torch.ones(200, 200)

        def sleep():
            started.wait()
            time.sleep(1000)

        def call_for_ever():
            started.wait()
            while True:
                rpc.rpc_sync("w", torch.neg, (torch.ones(9),))

        async def idle():
            await asyncio.sleep(1000)

        async def compute_async():
            compute()

        def wake_as_the_interpreter_ends():
            os.read(reader, 1)

        class Late:
            def __del__(self, write=os.write, sleep=time.sleep):
                write(self.writer, b"x")
                sleep(0.2)

        late = Late()
        reader, late.writer = os.pipe()
        sys.late = late

        options = rpc.TensorPipeRpcBackendOptions(init_method="gradwire://127.0.0.1:0")
        rpc.init_rpc("w", rank=0, world_size=1, rpc_backend_options=options)
        threading.Thread(target=call_for_ever, daemon=True).start()
        busy = wake_as_the_interpreter_ends, compute, sleep, call_for_ever, idle, compute_async
        kept = [rpc.remote("w", function) for function in busy]
        del late
        autograd.context().__enter__()
        kept.append(rpc.rpc_sync("w", torch.neg, (torch.ones(9, requires_grad=True),)))
        started.wait()
        {ending}
    """
    ended = script(program)
    assert (ended.returncode, ended.stderr) == (0 if ending == "pass" else 3, "")


def test_values_behind_references_are_finalized(script, tmp_path):
    program = """
        from gradwire import rpc

        def write(name):
            reference = rpc.RRef(open(name, "w"))
            reference.local_value().write("whole")
            return reference

        options = rpc.TensorPipeRpcBackendOptions(init_method="gradwire://127.0.0.1:0")
        rpc.init_rpc("w", rank=0, world_size=1, rpc_backend_options=options)
        write("dropped")
        kept = write("kept")
    """
    assert script(program).returncode == 0
    assert [(tmp_path / name).read_text() for name in ("dropped", "kept")] == ["whole"] * 2


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index


def test_a_forked_child_gets_errors_and_leaves_its_parent_unharmed(group):
    def drive():
        held = [rpc.remote("w1", echo, (1,)), rpc.rpc_async("w1", block), rpc.RRef(2)]

        def child():
            for use in lambda: rpc.rpc_sync("w1", echo, (1,)), held[0].to_here, held[1].wait:
                with pytest.raises(RuntimeError, match="fork"):
                    use()
            del use
            held.clear()
            options = rpc.TensorPipeRpcBackendOptions(init_method="gradwire://127.0.0.1:0")
            rpc.init_rpc("child", rank=0, world_size=1, rpc_backend_options=options)
            with autograd.context():
                assert rpc.rpc_async("child", echo, (torch.ones(1),)).wait() == 1
            rpc.shutdown()

        with autograd.context():
            held.append(rpc.rpc_sync("w1", echo, (torch.ones(1, requires_grad=True),)))
            (process := multiprocessing.get_context("fork").Process(target=child)).start()
            process.join()
            loader = torch.utils.data.DataLoader(
                Rows(), num_workers=2, multiprocessing_context="fork"
            )
            assert sum(rpc.rpc_sync("w1", echo, (row,)) for row in loader) == 28
        assert (process.exitcode, held[0].to_here()) == (0, 1)
        rpc.rpc_sync("w1", open_gate)

    group(drive)


def usage():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return torch.tensor([sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_is_flat_over_100_000_steps(group):
    def drive():
        x = torch.ones(4, requires_grad=True)

        def usage_after(steps):
            for step in range(steps):
                with autograd.context() as context:
                    if step % 8 == 0:
                        y = rpc.remote("w1", torch.square, (x * 2,)).to_here()
                    else:
                        y = rpc.rpc_async("w1", torch.square, (x,)).wait()
                    autograd.backward(context, [y.sum()])
            return torch.stack([usage(), rpc.rpc_sync("w1", usage)])

        before = usage_after(5_000)
        blocks, resident = (usage_after(100_000) - before).max(0).values.tolist()
        # One leaked object a step would be 100,000 blocks, and 48 bytes 4.8 MB.
        assert blocks < 5_000 and resident < 4 << 20, (blocks, resident)

    group(drive)
