"""Fine-tunes distilgpt2 on three workers, with a schedule and a checkpoint. Needs transformers.

    python distilgpt2.py                          # starts its own workers
    torchrun --nproc-per-node 3 distilgpt2.py
    python distilgpt2.py --local                  # the same steps in one process, with plain torch
    python distilgpt2.py --checkpoint run         # goes on from there if it is run again

Worker 0 drives. It keeps the embedding, which is also the output layer, so the two stay one tensor
and both of its gradients add up. Workers 1 and 2 each keep half of the transformer's blocks.
"""

from __future__ import annotations

import argparse
import os
import socket
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GPT2LMHeadModel
from transformers.utils import logging

from gradwire import autograd, checkpoint, rpc
from gradwire.nn import RemoteModule
from gradwire.optim import DistributedOptimizer

MODEL = "distilbert/distilgpt2"
WORKERS = 3
TEXT = """\
The keeper of the lighthouse at Marrow Point wound the clockwork every four hours, and wrote in
the log what the weather was doing. On clear nights the beam reached the fishing boats eleven miles
out. In fog it reached the garden wall, and then she rang the bell instead. Supplies came on the
first Monday of each month: oil, flour, tea, and the newspapers in a bundle, which she read in
order, one each morning, so that the world was always exactly a month behind. She said that this
did the news no harm, and that most of it was better for the wait.
"""


def pretrained() -> GPT2LMHeadModel:
    logging.disable_progress_bar()
    # Without dropout, so that a run does not depend on how many random generators it has.
    # This kind of attention is causal without being given a mask.
    return GPT2LMHeadModel.from_pretrained(
        MODEL, attn_implementation="sdpa", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )


def blocks(half: int) -> nn.Module:
    """Runs on the worker that keeps them."""
    layers = pretrained().transformer.h
    middle = len(layers) // 2
    return nn.Sequential(*(layers[middle:] if half else layers[:middle]))


class SplitModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.halves = nn.ModuleList(RemoteModule(f"rank:{i + 1}", blocks, (i,)) for i in range(2))
        model = pretrained()
        transformer = model.transformer
        self.ends = nn.ModuleDict(
            {
                "tokens": transformer.wte,
                "positions": transformer.wpe,
                "norm": transformer.ln_f,
                "head": model.lm_head,
            }
        )

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.ends.tokens(tokens) + self.ends.positions(torch.arange(tokens.shape[1]))
        for half in self.halves:
            hidden = half(hidden)
        return self.ends.head(self.ends.norm(hidden))

    def parameter_rrefs(self) -> list[rpc.RRef[nn.Parameter]]:
        local = [rpc.RRef(parameter) for parameter in self.ends.parameters()]
        return local + [each for half in self.halves for each in half.remote_parameters()]


class Split:
    """Trains the model on three workers."""

    def __init__(self, lr: float) -> None:
        self.model = SplitModel().train()
        self.optimizer = DistributedOptimizer(torch.optim.AdamW, self.model.parameter_rrefs(), lr)

    def loss(self, batch: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])

    def step(self, batch: Tensor) -> float:
        with autograd.context() as context_id:
            loss = self.loss(batch)
            autograd.backward(context_id, [loss])
            self.optimizer.step(context_id)
        return loss.item()


class Local:
    """Trains the model as transformers gives it, in this process."""

    def __init__(self, lr: float) -> None:
        self.model = pretrained().train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr)

    def loss(self, batch: Tensor) -> Tensor:
        logits = self.model(batch[:, :-1]).logits
        return nn.functional.cross_entropy(logits.transpose(1, 2), batch[:, 1:])

    def step(self, batch: Tensor) -> float:
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        return loss.item()


def train(trainer: Split | Local, options: argparse.Namespace, directory: str) -> bool:
    """Returns whether the model has learned."""
    text = options.text.read_text(encoding="utf-8") if options.text else " ".join(TEXT.split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    windows = tokens.unfold(0, min(options.length + 1, len(tokens)), 1)

    def batch(step: int) -> Tensor:
        generator = torch.Generator().manual_seed(step)
        return windows[torch.randint(len(windows), (options.batch,), generator=generator)]

    @torch.no_grad()
    def first_batch_loss() -> float:
        return trainer.loss(batch(1)).item()

    before = first_batch_loss()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, gamma=0.95)
    parts = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": scheduler}
    done = checkpoint.load(directory, parts) if checkpoint.exists(directory) else 0
    for step in range(done + 1, options.steps + 1):
        print(f"step {step}: loss {trainer.step(batch(step)):.6f}", flush=True)
        scheduler.step()
        if step % options.save_every == 0 or step == options.steps:
            checkpoint.save(directory, parts, step)
    after = first_batch_loss()
    print(f"first batch: loss {before:.6f} before, and {after:.6f} after")
    return after < 0.9 * before


def drive(options: argparse.Namespace) -> bool:
    trainer = (Local if options.local else Split)(options.lr)
    with tempfile.TemporaryDirectory() as scratch:
        return train(trainer, options, options.checkpoint or scratch)


def run(rank: int, options: argparse.Namespace) -> None:
    # The first call to a worker waits for it to download the model.
    backend = rpc.TensorPipeRpcBackendOptions(rpc_timeout=600)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=WORKERS, rpc_backend_options=backend)
    has_learned = rank != 0 or drive(options)
    rpc.shutdown()  # The others answer calls here, until worker 0 gets here too.
    if not has_learned:
        sys.exit("the model did not learn")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--local", action="store_true", help="train in one process")
    parser.add_argument("--text", type=Path, help="what to learn (default: a short story)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--checkpoint", help="its directory (default: a temporary one)")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    options = parser.parse_args()

    if options.local:
        if not drive(options):
            sys.exit("the model did not learn")
    elif "RANK" in os.environ:
        if int(os.environ["WORLD_SIZE"]) != WORKERS:
            parser.error(f"this needs {WORKERS} workers")
        run(int(os.environ["RANK"]), options)
    else:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(unused.getsockname()[1]))
        torch.multiprocessing.spawn(run, args=(options,), nprocs=WORKERS)


if __name__ == "__main__":
    main()
