"""PyTorch's side of the benchmarks of layers, models and all-reduce, for `cargo xtask bench`.

It is asked as `torch_peer.py` is: a line of JSON holds the arguments of a launch, and one answers.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait

import gloo
import gpt2
import layers
import pipeline
import replicas
import torch

LIMIT_SECONDS = 120

# It gets its rank and where the ranks meet. What rank 0 returns is the figure.
Work = Callable[[int, str], float]


def launch(size: int, work: Work) -> float:
    """Forks `size` ranks. On a failure it ends exactly those processes."""
    fork = multiprocessing.get_context("fork")
    figure = fork.Value("d")

    def run(rank: int, meeting: str) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        torch.manual_seed(0)
        own = work(rank, meeting)
        if rank == 0:
            figure.value = own

    # A TCP store would listen on every interface.
    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=run, args=(r, f"file://{folder}/store")) for r in range(size)]
        deadline = time.monotonic() + LIMIT_SECONDS
        try:
            for process in ranks:
                process.start()
            while running := [process.sentinel for process in ranks if process.is_alive()]:
                if not wait(running, deadline - time.monotonic()):
                    raise RuntimeError(f"the ranks were still running after {LIMIT_SECONDS} s")
                if any(process.exitcode for process in ranks):
                    break
            if any(codes := [process.exitcode for process in ranks]):
                raise RuntimeError(f"the ranks ended with {codes}")
        finally:
            for process in filter(fork.Process.is_alive, ranks):
                process.kill()
                process.join()
    return figure.value


def measure(case: str, local: bool, gradwire: bool, millis: int, size: int, ranks: int) -> float:
    if case.startswith("allreduce-"):
        return launch(ranks, partial(gloo.all_reduce_micros, size, ranks, millis / 1e3))
    if case == "ddp-mlp":
        work = replicas.on_gradwire if gradwire else replicas.on_gloo
        return launch(replicas.RANKS, partial(work, millis / 1e3))
    if case == "pipeline-1f1b":
        return launch(pipeline.STAGES, partial(pipeline.steps_per_second, millis / 1e3))
    if case == "gpt2-step" and local:
        return launch(1, lambda *_: gpt2.local_step_millis())
    if case == "gpt2-step":
        return launch(gpt2.STAGES + 1, gpt2.staged_step_millis)
    return launch(1, lambda *_: layers.pass_millis(case.removeprefix("layer-"), millis / 1e3))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("case")
    parser.add_argument("--local", action="store_true")
    parser.add_argument("--gradwire", action="store_true")
    parser.add_argument("--millis", type=int, default=300)
    parser.add_argument("--size", type=int, help="of an all-reduce, in bytes")
    parser.add_argument("--ranks", type=int, help="of an all-reduce")
    # Whatever torch prints goes to standard error.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_num_threads(1)
    print(json.dumps(torch.__version__), file=answers, flush=True)
    for line in sys.stdin:
        try:
            answer: object = {"value": measure(**vars(parser.parse_args(json.loads(line))))}
        except (RuntimeError, OSError) as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
