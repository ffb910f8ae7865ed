"""A group over gloo, and its all-reduce, which is timed and checked as gradwire's is."""

import contextlib
import math
import os
import socket
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

ROUNDS, PERIOD = 5, 251


@contextlib.contextmanager
def group(meeting: str, rank: int, ranks: int) -> Iterator[None]:
    dist.init_process_group("gloo", meeting, rank=rank, world_size=ranks)
    dist.barrier()
    use_reno()
    yield
    dist.barrier()
    dist.destroy_process_group()


def use_reno() -> None:
    """gradwire asks for it on loopback, and gloo has no such setting. Only TCP sockets take it."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy,
        ):
            copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def greatest(value: float) -> float:
    dist.all_reduce(box := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return float(box)


def check(buffer: Tensor) -> None:
    """Leaves zeros, which stay finite however often they are summed."""
    terms, ranks = torch.arange(len(buffer), dtype=torch.int32) % PERIOD, dist.get_world_size()
    dist.all_reduce(buffer.copy_(terms + dist.get_rank()))
    assert (buffer == ranks * terms + sum(range(ranks))).all(), "the sums are wrong"
    buffer.zero_()


def time_round(buffer: Tensor, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(buffer)
    return greatest(time.perf_counter() - start) / calls


def all_reduce_micros(size: int, ranks: int, seconds: float, rank: int, meeting: str) -> float:
    with group(meeting, rank, ranks):
        check(buffer := torch.empty(size // 4))
        calls = 1
        while (mean := time_round(buffer, calls)) * calls < seconds / ROUNDS:
            calls *= 2
        means = [time_round(buffer, math.ceil(seconds / ROUNDS / mean)) for _ in range(ROUNDS)]
        check(buffer)
    return statistics.median(means) * 1e6
