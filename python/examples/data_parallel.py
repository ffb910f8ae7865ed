"""Trains a small classifier on replicas that go on whoever dies.

gradwire run -n 3 --restarts 5 -- python data_parallel.py
torchrun --nproc-per-node 3 data_parallel.py
"""

import argparse
import json
import os

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradwire import rpc
from gradwire.replica import Replica

SHARDS, ROWS = 6, 32


def shard_of(step: int, shard: int) -> tuple[Tensor, Tensor]:
    """Points and their quadrants. Any replica may be asked for any shard, and must get the same."""
    points = torch.randn(ROWS, 2, generator=torch.Generator().manual_seed(step * SHARDS + shard))
    return points, (points > 0).long() @ torch.tensor([1, 2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps

    model = nn.Sequential(nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    rank = os.environ.get("GRADWIRE_RANK") or os.environ["RANK"]
    rpc.init_rpc(
        f"replica{rank}", rpc_backend_options=rpc.TensorPipeRpcBackendOptions(elastic=True)
    )
    replica = Replica(model, optimizer, stateful=[scheduler])

    def forward(shard: int) -> Tensor:
        points, labels = shard_of(replica.steps, shard)
        return functional.cross_entropy(model(points), labels)

    while replica.steps < steps:
        replica.progress = replica.step(SHARDS, forward)
        scheduler.step()
    replica.finish()
    print(json.dumps({"loss": replica.progress, "digest": replica.digest()}) + "\n", end="")
    rpc.shutdown()


if __name__ == "__main__":
    main()
