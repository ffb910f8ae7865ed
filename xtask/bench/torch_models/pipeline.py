"""A small transformer on two ranks, under torch's 1F1B schedule over gloo."""

import time
from itertools import cycle

import torch
import torch.distributed as dist
from layers import FEWEST_LAPS, attention
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional

BYTES, CONTEXT, WIDTH, HEADS = 256, 32, 128, 4
STAGES, BATCH, MICRO_BATCHES, DISTINCT_BATCHES = 2, 32, 8, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.merge = nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.SiLU(), down)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.merge(attention(self.project(x), HEADS))
        return x + self.feed_forward(x)


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def steps_per_second(seconds: float, rank: int, meeting: str) -> float:
    dist.init_process_group("gloo", meeting, rank=rank, world_size=STAGES)
    texts = torch.randint(BYTES, (DISTINCT_BATCHES, BATCH, CONTEXT + 1))
    batches = [(text[:, :-1].contiguous(), text[:, 1:].contiguous()) for text in texts]
    first = nn.Sequential(nn.Embedding(BYTES, WIDTH), Block(), Block())
    last = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))
    module = [first, last][rank]
    stage = PipelineStage(module, rank, STAGES, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=mean_loss)
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-3, fused=True)

    def step(text: Tensor, following: Tensor) -> float:
        losses: list[Tensor] = []
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(text)
        else:
            schedule.step(target=following, losses=losses, return_outputs=False)
        optimizer.step()
        return sum(loss.item() for loss in losses)

    def rate(steps: int) -> float:
        """That of the slower rank, so that both agree on it."""
        dist.barrier()
        start = time.perf_counter()
        for _, batch in zip(range(steps), upcoming, strict=False):
            step(*batch)
        dist.all_reduce(taken := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
        return steps / taken.item()

    upcoming = cycle(batches)
    first_loss = step(*next(upcoming))
    measured = rate(max(FEWEST_LAPS, round(seconds * rate(FEWEST_LAPS))))
    assert step(*batches[0]) < first_loss or stage.is_first
    dist.barrier()
    dist.destroy_process_group()
    return measured
