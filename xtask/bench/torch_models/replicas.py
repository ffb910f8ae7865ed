"""A perceptron on two ranks, each with 128 rows in every step: under DDP over gloo, or gradwire."""

import math
import time
from collections.abc import Callable

import gloo
import torch
from torch import Tensor, nn
from torch.nn import functional

RANKS, ROWS, INPUTS, CLASSES, DISTINCT_BATCHES = 2, 128, 784, 10, 64


class Job:
    def __init__(self) -> None:
        shape = (DISTINCT_BATCHES * RANKS, ROWS)
        images, labels = torch.rand(*shape, INPUTS), torch.randint(CLASSES, shape)
        self.shards = list(zip(images, labels, strict=True))
        self.model = nn.Sequential(nn.Linear(INPUTS, 256), nn.ReLU(), nn.Linear(256, CLASSES))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3, fused=True)

    def loss(self, model: nn.Module, step: int, shard: int) -> Tensor:
        images, labels = self.shards[step % DISTINCT_BATCHES * RANKS + shard]
        return functional.cross_entropy(model(images), labels)


def rate(seconds: float, step: Callable[[int], float], greatest: Callable[[int], int]) -> float:
    """The warm-up is a pass over all batches, which also shows how many steps fit the time."""
    start = time.perf_counter()
    first, *_ = map(step, range(DISTINCT_BATCHES))
    steps = greatest(math.ceil(DISTINCT_BATCHES * seconds / (time.perf_counter() - start)))
    start = time.perf_counter()
    for index in range(steps):
        step(index)
    measured = steps / (time.perf_counter() - start)
    assert step(0) < first
    return measured


def on_gloo(seconds: float, rank: int, meeting: str) -> float:
    job = Job()

    def step(index: int) -> float:
        job.optimizer.zero_grad()
        (loss := job.loss(model, index, rank)).backward()
        job.optimizer.step()
        return loss.item()

    with gloo.group(meeting, rank, RANKS):
        model = nn.parallel.DistributedDataParallel(job.model, gradient_as_bucket_view=True)
        return rate(seconds, step, lambda own: int(gloo.greatest(own)))


def on_gradwire(seconds: float, rank: int, meeting: str) -> float:
    from gradwire import rpc
    from gradwire.replica import Replica

    options = rpc.TensorPipeRpcBackendOptions(init_method=meeting)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=RANKS, rpc_backend_options=options)
    job = Job()
    replica = Replica(job.model, job.optimizer)

    def step(index: int) -> float:
        return replica.step(RANKS, lambda shard: job.loss(job.model, index, shard))

    measured = rate(seconds, step, lambda own: max(rpc.api._all_gather(own).values()))
    replica.finish()
    rpc.shutdown()
    return measured
