"""Two trainers teach one model, which lives on a parameter server, to tell three spirals apart.

    python parameter_server.py
    torchrun --nproc-per-node 3 parameter_server.py

Each trainer has its own data and its own optimizer, and neither waits for the other.
"""

from __future__ import annotations

import math
import os
import socket
import sys

import torch
from torch import Tensor, nn

from gradwire import autograd, rpc
from gradwire.nn import RemoteModule
from gradwire.optim import DistributedOptimizer

CLASSES = 3
STEPS = 200
BATCH = 64
REQUIRED_ACCURACY = 0.9


def spirals(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    labels = torch.randint(CLASSES, (count,), generator=generator)
    radius = 0.2 + 1.8 * torch.rand(count, generator=generator)
    angle = 2 * radius + 2 * math.pi * labels / CLASSES
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return points + 0.03 * torch.randn(count, 2, generator=generator), labels


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)
    )


def train(model: RemoteModule, seed: int) -> None:
    """Runs on each trainer."""
    generator = torch.Generator().manual_seed(seed)
    optimizer = DistributedOptimizer(torch.optim.Adam, model.remote_parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in range(1, STEPS + 1):
        points, labels = spirals(BATCH, generator)
        with autograd.context() as context_id:
            loss = nn.functional.cross_entropy(model(points), labels)
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        scheduler.step()
        if step % 50 == 0:
            print(f"{rpc.get_worker_info().name}: step {step}, loss {loss.item():.3f}", flush=True)


def serve(trainers: range) -> float:
    """Runs on the server: has the trainers train a new model, and returns its accuracy."""
    model = RemoteModule("server/cpu", make_model)
    runs = [rpc.rpc_async(rank, train, (model, rank), timeout=600) for rank in trainers]
    torch.futures.wait_all(runs)
    points, labels = spirals(1000, torch.Generator().manual_seed(0))
    with torch.no_grad():
        return float((model(points).argmax(dim=1) == labels).float().mean())


def run(rank: int, world_size: int) -> None:
    torch.set_num_threads(1)
    rpc.init_rpc(f"trainer{rank}" if rank else "server", rank=rank, world_size=world_size)
    accuracy = serve(range(1, world_size)) if rank == 0 else None
    rpc.shutdown()  # The trainers answer calls here, until the server gets here too.
    if accuracy is not None:
        print(f"accuracy {accuracy:.3f}")
        if accuracy < REQUIRED_ACCURACY:
            sys.exit("the model did not learn")


def main() -> None:
    if "RANK" in os.environ:
        run(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        return
    with socket.create_server(("127.0.0.1", 0)) as unused:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(unused.getsockname()[1]))
    torch.multiprocessing.spawn(run, args=(3,), nprocs=3)


if __name__ == "__main__":
    main()
