"""The steps of the example `finetune` on a model of distilgpt2's sizes, with random weights.

It takes torch's quickest ways: fused attention, GELU and AdamW, and the batch in one piece.
On three stages the tied table is kept as ours is: a sparse gradient goes to the last, and the
values come back.
"""

import math
import time
from collections.abc import Callable

import torch
import torch.distributed.autograd as dist_autograd
from layers import BATCH, LENGTH, VOCABULARY, WIDTH, attention
from torch import Tensor, nn
from torch.distributed import rpc
from torch.nn import functional

STAGES, BLOCKS, POSITIONS = 3, 6, 1024
WARM_UP_STEPS, MEASURED_STEPS = 2, 3
NORM_LIMIT = 1.0


class Input(nn.Module):
    def __init__(self, sparse: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH, sparse=sparse)
        self.positions = nn.Embedding(POSITIONS, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions(torch.arange(LENGTH))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU("tanh"), down)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.merge(attention(self.project(x)))
        return x + self.feed_forward(x)


def output() -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))


def adamw(weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(weights, lr=5e-5, fused=True)


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def step_millis(step: Callable[[Tensor, Tensor], float], cpu_time: Callable[[], float]) -> float:
    text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
    batch = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    losses = [step(*batch) for _ in range(WARM_UP_STEPS)]
    before = cpu_time()
    losses += [step(*batch) for _ in range(MEASURED_STEPS)]
    spent = cpu_time() - before
    assert losses[-1] < losses[0], losses
    return spent * 1e3 / MEASURED_STEPS


def local_step_millis() -> float:
    first, last = Input(sparse=False), output()
    first.tokens.weight = last[1].weight
    model = nn.Sequential(first, *(Block() for _ in range(BLOCKS)), last)
    optimizer = adamw(list(model.parameters()))

    def step(tokens: Tensor, following: Tensor) -> float:
        loss = mean_loss(model(tokens), following)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), NORM_LIMIT)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step_millis(step, time.process_time)


class Stage:
    def __init__(self, index: int) -> None:
        blocks = [Block() for _ in range(BLOCKS // 2)]
        self.model = nn.Sequential(*[[Input(sparse=True), *blocks], blocks, [output()]][index])
        self.weights = list(self.model.parameters())
        self.table = self.weights.pop(0) if index == 0 else self.weights[-1]
        self.optimizer = adamw(self.weights)

    def forward(self, x: "Tensor | rpc.RRef") -> Tensor:
        return self.model(x if isinstance(x, Tensor) else x.to_here())

    def loss(self, x: "rpc.RRef", following: Tensor) -> Tensor:
        return mean_loss(self.forward(x), following)

    def table_rows(self, context: int) -> tuple[Tensor, Tensor]:
        gradient = dist_autograd.get_gradients(context)[self.table].coalesce()
        return gradient.indices()[0], gradient.values()

    def squared_norm(self, context: int, follower: "rpc.RRef | None") -> float:
        gradients = dist_autograd.get_gradients(context)
        for weight in self.weights:
            weight.grad = gradients[weight]
        if follower is not None:
            gradients[self.table].index_add_(0, *follower.rpc_sync().table_rows(context))
        return nn.utils.get_total_norm([weight.grad for weight in self.weights]).item() ** 2

    def step(self, norm: float, follower: "rpc.RRef | None") -> None:
        nn.utils.clip_grads_with_norm_(self.weights, NORM_LIMIT, torch.tensor(norm))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.lead(follower)

    def lead(self, follower: "rpc.RRef | None") -> None:
        if follower is not None:
            follower.rpc_sync().follow(self.table.detach())

    def follow(self, values: Tensor) -> None:
        self.table.data = values


def drive() -> float:
    first, middle, last = (rpc.remote(index + 1, Stage, (index,)) for index in range(STAGES))
    followers = [(first, None), (middle, None), (last, first)]
    last.rpc_sync().lead(first)

    def step(tokens: Tensor, following: Tensor) -> float:
        with dist_autograd.context() as context:
            hidden = middle.remote().forward(first.remote().forward(tokens))
            loss = last.rpc_sync().loss(hidden, following)
            dist_autograd.backward(context, [loss])
            squares = [stage.rpc_async().squared_norm(context, it) for stage, it in followers]
            norm = math.sqrt(sum(torch.futures.wait_all(squares)))
            torch.futures.wait_all([stage.rpc_async().step(norm, it) for stage, it in followers])
        return loss.item()

    def cpu_time() -> float:
        return sum(rpc.rpc_sync(rank, time.process_time) for rank in range(STAGES + 1))

    return step_millis(step, cpu_time)


def staged_step_millis(rank: int, meeting: str) -> float:
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=4, init_method=meeting)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=STAGES + 1, rpc_backend_options=options)
    figure = drive() if rank == 0 else 0.0
    rpc.shutdown()
    return figure
