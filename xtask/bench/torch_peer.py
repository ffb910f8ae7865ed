"""torch.distributed.rpc's side of the benchmarks. `cargo xtask bench` runs this.

Importing torch takes seconds, so it is done once. Each line of standard input holds the arguments
of one launch as a JSON list; fresh workers are forked for it, and one line of JSON answers it.
"""

from __future__ import annotations

import argparse
import gzip
import json
import multiprocessing
import os
import socket
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import wait
from pathlib import Path

os.environ.update(MASTER_ADDR="127.0.0.1", TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
warnings.filterwarnings("ignore")

import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn
from torch.distributed import rpc
from torch.distributed.optim import DistributedOptimizer

Options = argparse.Namespace
Sample = dict[str, float]

TRANSPORTS = {
    "default": {},
    "tcp": {"_transports": ["uv"], "_channels": ["basic"]},
    "tcp-multiplexed": {"_transports": ["uv"], "_channels": ["mpt_uv"]},
}
PEER = "w1"
WINDOW = 256
BATCH = 128
FEWEST_LAPS = 3
LIMIT_SECONDS = 120


def check(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(f"wrong {what}")


# ---- Timing, as in harness/src/timing.rs ----


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # The clock that clock_getcpuclockid names.


def laps_for(seconds: float, lap: Callable[[], object]) -> list[float]:
    laps: list[float] = []
    started = last = time.perf_counter()
    while len(laps) < FEWEST_LAPS or last - started < seconds:
        lap()
        now = time.perf_counter()
        laps.append(now - last)
        last = now
    return laps


def measure(lap: Callable[[], object], options: Options) -> tuple[list[float], float]:
    """The sorted times of the laps after a warm-up, and both processes' CPU time for each lap."""
    pids = os.getpid(), rpc.rpc_sync(PEER, os.getpid)
    laps_for(options.millis / 3e3, lap)
    before = sum(map(cpu_seconds, pids))
    laps = laps_for(options.millis / 1e3, lap)
    cpu = sum(map(cpu_seconds, pids)) - before
    return sorted(laps), cpu / len(laps)


def latency_of(call: Callable[[], object], options: Options) -> Sample:
    laps, cpu = measure(call, options)
    median, p99 = laps[len(laps) // 2], laps[len(laps) * 99 // 100]
    return {"value": median * 1e6, "p99_us": p99 * 1e6, "cpu_us": cpu * 1e6}


# ---- Functions that run on the callee ----


def nothing() -> None:
    return None


def echo(tensor: Tensor) -> Tensor:
    return tensor


def new_parameter() -> Tensor:
    return torch.ones(3, 3, requires_grad=True)


def add_parameter(parameter: rpc.RRef[Tensor], x: Tensor) -> Tensor:
    return parameter.local_value() + x


def new_stage(index: int) -> nn.Module:
    torch.manual_seed(index)
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU()) if index == 0 else nn.Linear(256, 10)


def run_stage(stage: rpc.RRef[nn.Module], x: Tensor) -> Tensor:
    return stage.local_value()(x)


def stage_parameters(stage: rpc.RRef[nn.Module]) -> list[rpc.RRef[Tensor]]:
    return [rpc.RRef(parameter) for parameter in stage.local_value().parameters()]


# ---- The cases, which run on rank 0 ----


def case_latency(options: Options) -> Sample:
    call = partial(rpc.rpc_sync, PEER, nothing)
    check(call() is None, "reply")
    return latency_of(call, options)


def case_inflight(options: Options) -> Sample:
    send = partial(rpc.rpc_async, PEER, nothing)
    pending = deque(send() for _ in range(WINDOW))

    def lap() -> None:
        for _ in range(WINDOW):
            pending.popleft().wait()
            pending.append(send())

    laps, cpu = measure(lap, options)
    check(torch.futures.wait_all(list(pending)) == [None] * WINDOW, "replies")
    return {"value": WINDOW * len(laps) / sum(laps), "cpu_us": cpu / WINDOW * 1e6}


def case_echo(size: int, as_bandwidth: bool, options: Options) -> Sample:
    tensor = torch.rand(size // 4)
    call = partial(rpc.rpc_sync, PEER, echo, (tensor,))
    sample = latency_of(call, options)
    check(torch.equal(call(), tensor), "echo")
    return sample | {"value": 2 * size / sample["value"] / 1e3} if as_bandwidth else sample


def case_rref(options: Options) -> Sample:
    tensor = torch.rand(3, 3)

    def call() -> Tensor:
        return rpc.remote(PEER, echo, (tensor,)).to_here()

    sample = latency_of(call, options)
    check(torch.equal(call(), tensor), "value")
    return sample


def case_autograd(options: Options) -> Sample:
    a, b = new_parameter(), new_parameter()

    def step(checked: bool = False) -> None:
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [rpc.rpc_sync(PEER, torch.add, (a, b)).sum()])
            if checked:
                gradients = dist_autograd.get_gradients(context)
                check(all(torch.equal(gradients[x], torch.ones(3, 3)) for x in (a, b)), "gradient")

    sample = latency_of(step, options)
    step(checked=True)
    return sample


def case_optim(options: Options) -> Sample:
    parameter, x = rpc.remote(PEER, new_parameter), new_parameter()
    optimizer = DistributedOptimizer(torch.optim.SGD, [parameter], lr=0.5)
    steps = 0

    def step() -> None:
        nonlocal steps
        with dist_autograd.context() as context:
            loss = rpc.rpc_sync(PEER, add_parameter, (parameter, x)).sum()
            dist_autograd.backward(context, [loss])
            optimizer.step(context)
        steps += 1

    sample = latency_of(step, options)
    check(torch.equal(parameter.to_here(), torch.full((3, 3), 1 - 0.5 * steps)), "parameter")
    return sample


@cache
def load(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        raw = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(raw), dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 784) / 255.0, read("labels-idx1", 8).long()


def case_mlp(options: Options) -> Sample:
    """One epoch, with the gathering of batches and without the test."""
    stages = [rpc.remote(f"w{index + 1}", new_stage, (index,)) for index in range(2)]
    parameters = [p for s in stages for p in rpc.rpc_sync(s.owner(), stage_parameters, (s,))]
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=1e-3)

    def forward(x: Tensor) -> Tensor:
        for stage in stages:
            x = rpc.rpc_sync(stage.owner(), run_stage, (stage, x))
        return x

    x, y = load(options.data, "train")
    batches = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).split(BATCH)
    started = time.perf_counter()
    for rows in batches:
        with dist_autograd.context() as context:
            loss = nn.functional.cross_entropy(forward(x[rows]), y[rows])
            dist_autograd.backward(context, [loss])
            optimizer.step(context)
    steps_per_s = len(batches) / (time.perf_counter() - started)
    x, y = load(options.data, "t10k")
    with torch.no_grad():
        return {"value": steps_per_s, "accuracy": int((forward(x).argmax(1) == y).sum()) / len(y)}


def case_lifecycle(_: Options) -> Sample:
    check(rpc.get_worker_info("w7").id == 7, "roster")
    return {}


CASES: dict[str, tuple[int, Callable[[Options], Sample]]] = {
    "latency": (2, case_latency),
    "inflight-256": (2, case_inflight),
    "echo-4k": (2, partial(case_echo, 4 << 10, False)),
    "echo-1m": (2, partial(case_echo, 1 << 20, True)),
    "echo-64m": (2, partial(case_echo, 64 << 20, True)),
    "rref": (2, case_rref),
    "autograd": (2, case_autograd),
    "optim": (2, case_optim),
    "mlp": (3, case_mlp),
    "lifecycle-8": (8, case_lifecycle),
}


# ---- Processes ----


def launch(options: Options) -> Sample:
    """Forks the workers and runs the case. On a failure it ends exactly those processes."""
    size, case = CASES[options.case]
    if options.case == "mlp":
        for split in ("train", "t10k"):
            load(options.data, split)
    fork = multiprocessing.get_context("fork")
    reports, all_here = fork.SimpleQueue(), fork.Barrier(size)
    # torch's own store would listen on every interface, so it is handed a loopback socket.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]

    def worker(rank: int) -> None:
        warnings.simplefilter("ignore")  # Importing torch turns its deprecation warnings back on.
        # torch remakes its thread pool on first use after a fork, and aborts if two threads do so.
        torch.set_num_threads(1)
        all_here.wait()
        started = time.monotonic()
        if rank == 0:
            _store = torch.distributed.TCPStore(
                "127.0.0.1", port, is_master=True, wait_for_workers=False,
                multi_tenant=True, master_listen_fd=listener.detach(),
            )  # fmt: skip
        backend = rpc.TensorPipeRpcBackendOptions(
            num_worker_threads=options.threads,
            init_method=f"tcp://127.0.0.1:{port}",
            **TRANSPORTS[options.transport],
        )
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=backend)
        sample = case(options) if rank == 0 else {}
        rpc.shutdown()
        reports.put((sample, started, time.monotonic()))
        all_here.wait()  # The others' shutdowns fail if rank 0's store goes first.

    workers = [fork.Process(target=worker, args=(rank,)) for rank in range(size)]
    deadline = time.monotonic() + LIMIT_SECONDS
    try:
        with listener:
            for process in workers:
                process.start()
        while running := [process.sentinel for process in workers if process.is_alive()]:
            if not wait(running, deadline - time.monotonic()):
                raise RuntimeError(f"the workers were still running after {LIMIT_SECONDS} s")
            if any(process.exitcode for process in workers):
                break
        if any(codes := [process.exitcode for process in workers]):
            raise RuntimeError(f"the workers ended with {codes}")
    finally:
        for process in workers:
            if process.is_alive():
                process.kill()
                process.join()
    samples, starts, ends = zip(*(reports.get() for _ in workers))
    return max(samples, key=len) or {"value": (max(ends) - min(starts)) * 1e3}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--transport", choices=TRANSPORTS, default="default")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--millis", type=int, default=300)
    parser.add_argument("--data", type=Path)
    # Whatever torch prints goes to standard error.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_num_threads(1)
    print(json.dumps(torch.__version__), file=answers, flush=True)
    for line in sys.stdin:
        try:
            answer: object = launch(parser.parse_args(json.loads(line)))
        except (RuntimeError, OSError) as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
