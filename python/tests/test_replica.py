"""Replicas of a module, of which some die."""

import copy
import gc
import json
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Optimizers need it, and each forked worker would take seconds over it.
from support import counts, eventually, join_elastic
from torch import nn
from torch.nn import functional

from gradwire import rpc
from gradwire.replica import Replica

ROWS, STEPS = 12, 6
SHARDS = [slice(0, 5), slice(5, 5), slice(5, 8), slice(8, 12)]


class Network(nn.Module):
    """It has a sparse gradient, a frozen parameter, and one that only some steps use."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Embedding(50, 4, sparse=True)
        self.inner, self.sometimes, self.outer = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.outer.bias.requires_grad_(False)
        self.double()
        dense = [it for name, it in self.named_parameters() if not name.startswith("table")]
        self.optimizers = [
            torch.optim.SparseAdam(self.table.parameters(), 0.1),
            torch.optim.AdamW(dense, 0.05),
        ]
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[1], 0.7)
        self.clip = lambda: nn.utils.clip_grad_norm_(dense, 0.3)

    def loss(self, step, rows):
        tokens = (torch.arange(ROWS) * 3 + step * 11)[rows] % 50
        x = self.inner(self.table(tokens)).tanh()
        x = self.sometimes(x) if step % 2 else x
        return functional.mse_loss(self.outer(x)[:, 0], tokens.double().sin()), len(tokens)


def alone():
    network, losses = Network(0), []
    for step in range(STEPS):
        network.zero_grad()
        loss, _ = network.loss(step, slice(None))
        loss.backward()
        network.clip()
        for optimizer in [*network.optimizers, network.scheduler]:
            optimizer.step()
        losses.append(loss.item())
    return network, losses


def train(rank, in_shard=lambda step: None, after_step=lambda step: None):
    """Trains to the end, checks the result against one process, and gives the replica."""
    network = Network(rank)
    replica = Replica(
        network,
        network.optimizers,
        stateful=[network.scheduler],
        progress=[],
        before_update=network.clip,
    )

    def forward(shard):
        in_shard(replica.steps)
        return network.loss(replica.steps, SHARDS[shard])

    while replica.steps < STEPS:
        loss = replica.step(len(SHARDS), forward)
        network.scheduler.step()
        replica.progress.append(loss)
        after_step(replica.steps)
    replica.finish()
    expected, losses = alone()
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)
    assert replica.progress == pytest.approx(losses, abs=1e-9)
    return replica


def enter(rank, size, port, **options):
    join_elastic(rank, size, f"gradwire://127.0.0.1:{port}", **options)


def ranks_of(replica):
    return [member.id for member in replica.members]


@pytest.mark.parametrize(
    ("victim", "harm"),
    [(0, "SIGKILL"), (1, "SIGKILL"), (2, "SIGKILL"), (0, "SIGSTOP"), (0, "SIGINT")],
)
def test_survivors_take_the_steps_of_one_process(forked, port, victim, harm):
    def body(rank):
        def in_shard(step):
            if (rank, step) == (victim, 2):
                signal.raise_signal(getattr(signal, harm))

        enter(rank, 3, port, silence_limit=3 if harm == "SIGSTOP" else 600)
        assert ranks_of(train(rank, in_shard)) == [it for it in range(3) if it != victim]
        rpc.shutdown()

    forked(body, 3, doomed=[victim])


def test_a_killed_rank_0_comes_back(forked, port):
    fork = multiprocessing.get_context("fork")
    have_gone_on, is_back = fork.Event(), fork.Event()

    def body(process):
        def after_step(steps):
            if (process, steps) == (0, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            if steps == 4:
                have_gone_on.set()
                is_back.wait()

        if process == 3:
            have_gone_on.wait()
            enter(0, 3, port)
            is_back.set()
        else:
            enter(process, 3, port)
        assert ranks_of(train(process, after_step=after_step)) == [0, 1, 2]
        rpc.shutdown()

    forked(body, 4, doomed=[0])


def test_a_side_without_a_quorum_stops(forked, port):
    def body(rank):
        def after_step(steps):
            if rank < 2 and steps == 2:
                signal.raise_signal(signal.SIGSTOP)

        enter(rank, 3, port, silence_limit=3)
        with pytest.raises(rpc.NoQuorumError, match="quorum"):
            train(rank, after_step=after_step)

    forked(body, 3, doomed=[0, 1])


def test_ctrl_c_in_a_wait_lets_the_others_go_on_while_its_program_lives(forked, port):
    fork = multiprocessing.get_context("fork")
    is_waiting, has_left, has_finished = fork.Event(), fork.Event(), fork.Event()

    def interrupt():
        is_waiting.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def in_shard(step):
        if step == 2 and not has_left.is_set():
            eventually(lambda: counts()["collectives.early_bytes"])
            is_waiting.set()
            has_left.wait()

    def body(rank):
        enter(rank, 2, port)
        if rank == 0:
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                train(rank)
            has_left.set()
            has_finished.wait()
        else:
            assert ranks_of(train(rank, in_shard)) == [1]
            has_finished.set()
        rpc.shutdown()

    forked(body, 2)


def test_a_latecomer_is_told_that_training_has_ended(forked, port):
    turn = multiprocessing.get_context("fork").Barrier(2)

    def body(rank):
        if rank == 0:
            enter(0, 1, port)
            replica = train(0)
        turn.wait()
        if rank == 1:
            enter(1, 1, port)
            with pytest.raises(rpc.StaleError, match="training has ended"):
                train(1)
        turn.wait()
        assert rank == 1 or replica.steps == STEPS
        rpc.shutdown()

    forked(body, 2)


def test_a_replica_in_a_cycle_is_freed_and_takes_its_hooks_along(group):
    class Trainer:
        def __init__(self, module):
            optimizer = torch.optim.SGD(module.parameters(), 1)
            self.replica = Replica(module, optimizer, before_update=lambda: self.replica.steps)
            self.replica.step(1, lambda _: module.weight.sum())

    def drive():
        module = nn.Linear(1, 1)
        trainer = weakref.ref(Trainer(module))
        gc.collect()
        assert trainer() is None
        assert not module.weight._post_accumulate_grad_hooks

    group(drive, size=1)


def test_buffers_follow_the_mean_of_the_shards(group):
    def drive():
        torch.manual_seed(0)
        module = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(
            memory_format=torch.channels_last
        )
        module.register_buffer("mask", torch.tensor([float("-inf"), 0]))
        module.register_buffer("cache", torch.rand(()) + os.getpid(), persistent=False)
        module.half_scale = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
        outside = torch.ones(1, dtype=torch.complex64, requires_grad=True)
        images, first = torch.randn(3, 4, 2, 3, 3), copy.deepcopy(module)
        replica = Replica(module, torch.optim.SGD([*module.parameters(), outside], 0.25))

        def loss(module, shard):
            return module(images[shard]).sin().mean() + module.half_scale + outside.abs()

        replica.step(3, lambda shard: loss(module, shard))
        replica.finish()

        copies = [copy.deepcopy(first) for _ in range(3)]
        for shard, own in enumerate(copies):
            loss(own, shard).backward()
        mean = sum(own[1].running_mean for own in copies) / 3
        gradient = sum(own[0].weight.grad for own in copies) / 3
        torch.testing.assert_close(module[1].running_mean, mean)
        torch.testing.assert_close(module[0].weight, first[0].weight - 0.25 * gradient)
        assert module[0].weight.grad.stride() == module[0].weight.stride()
        assert module[1].num_batches_tracked == 1
        assert module.mask.tolist() == [float("-inf"), 0]
        assert module.cache > os.getpid() - 1
        assert module.half_scale == outside == 0.75

    group(drive, everywhere=True)


class Remembering(nn.Linear):
    """Its forward pass puts its input in a buffer's place."""

    def __init__(self):
        super().__init__(2, 1)
        self.register_buffer("latest", torch.zeros(2))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("graph", torch.eye(2).to_sparse())

    def forward(self, input):
        self.latest = input
        self.calls += 1
        return super().forward(input).sum()


def test_a_buffer_may_be_replaced_or_sparse_but_keeps_its_shape(group):
    def drive():
        module, inputs = Remembering(), torch.tensor([[1.0, 2], [3, 6]])
        replica = Replica(module, torch.optim.SGD(module.parameters(), 0.1))
        replica.step(2, lambda shard: module(inputs[shard]))
        with pytest.raises(rpc.RpcError, match="changed the shape of the buffer 'latest'"):
            replica.step(1, lambda _: module(inputs))
        replica.finish()
        assert (module.latest.tolist(), module.calls) == ([2, 4], 1)
        assert inputs.tolist() == [[1, 2], [3, 6]]

    group(drive, everywhere=True)


def test_reduction_overlaps_the_backward_pass(group):
    def drive():
        module = nn.Sequential(nn.Linear(1, 1024, bias=False), nn.Linear(1024, 1024, bias=False))
        replica, held = Replica(module, torch.optim.SGD(module.parameters(), 0.1)), []
        is_first = rpc.get_worker_info().id == 0

        def forward(_):
            outputs = module(torch.ones(1))
            if replica.steps == 1 and is_first:
                # The other rank is held between the layers, until its last layer's sum is here.
                eventually(lambda: counts()["collectives.early_bytes"])
                rpc.api._barrier(["w0", "w1"])
                held.append(True)
            elif replica.steps == 1:
                module[0].weight.register_hook(
                    lambda _: held.append(rpc.api._barrier(["w0", "w1"]))
                )
            return outputs.sum()

        replica.step(2, forward)
        replica.step(2, forward)
        assert len(held) == 1

    group(drive, everywhere=True)


def test_an_exception_in_one_shard_fails_the_step_for_all(group):
    def drive():
        module = nn.Linear(1, 1, bias=False)
        optimizer = torch.optim.SGD(module.parameters(), 1)
        replica = Replica(module, optimizer)
        first = module.weight.item()

        def forward(shard):
            return module.weight.sum() * {0: 1}[shard]

        with pytest.raises(rpc.RpcError, match=r"shard 1 failed on `w1`.*KeyError") as raised:
            replica.step(2, forward)
        assert isinstance(raised.value.__cause__, KeyError) == (rpc.get_worker_info().id == 1)
        for wrong, words in [
            (lambda _: 1.0, "must give a loss"),
            (lambda _: module.weight.sum() / 0, "its loss is"),
            (lambda _: (module.weight.sum(), -1), "weight is -1"),
            (lambda _: replica.step(1, forward), "in the middle of a step"),
        ]:
            with pytest.raises(rpc.RpcError, match=words):
                replica.step(2, wrong)
        assert (replica.steps, module.weight.item()) == (5, first)
        replica.step(1, forward)
        assert module.weight.item() == pytest.approx(first - 1)

        optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
        with pytest.raises(RuntimeError, match="came after the replica was made"):
            replica.step(1, forward)
        with pytest.raises(TypeError, match="LBFGS, whose `step` needs an argument"):
            Replica(module, torch.optim.LBFGS(module.parameters()))

    group(drive, everywhere=True)


def die_and_come_back():
    """A rank's program. Rank 1 holds its fifth step until rank 0 is back."""
    rank, is_restarted = int(os.environ["GRADWIRE_RANK"]), "GRADWIRE_RESTARTS" in os.environ
    computed = set()

    def after_step(steps):
        if (rank, steps) == (0, 2):
            signal.raise_signal(signal.SIGKILL)
        if steps == 4:
            eventually(lambda: len(rpc.get_view().members) == 2)

    options = rpc.TensorPipeRpcBackendOptions(elastic=True)
    rpc.init_rpc(f"w{rank}", rpc_backend_options=options)
    replica = train(rank, computed.add, after_step)
    assert ranks_of(replica) == [0, 1]
    assert min(computed) >= 2 if is_restarted else rank != 0
    print(json.dumps({"digest": replica.digest()}))
    rpc.shutdown()


def results(ended):
    assert ended.returncode == 0, ended.stderr
    lines = [line[line.index("{") :] for line in ended.stdout.splitlines() if "{" in line]
    return [json.loads(line) for line in lines]


def test_gradwire_run_restarts_rank_0_into_the_living_group(script):
    command = ["-m", "gradwire._command", "run", "-n", "2", "--restarts", "1", "--", sys.executable]
    program = "import test_replica; test_replica.die_and_come_back()"
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    first, second = results(script(program, *command, PYTHONPATH=path))
    assert first == second


def test_the_example_runs_under_torchrun(script, port):
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    source = (Path(__file__).parents[1] / "examples" / "data_parallel.py").read_text()
    first, second = results(script(source, *command, arguments=["--steps=40"]))
    assert first == second
    assert first["loss"] < 0.5
