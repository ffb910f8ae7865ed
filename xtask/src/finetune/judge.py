"""Runs the example `finetune`, and compares it with itself in one process and with transformers."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS, LENGTH, RATE, TOLERANCE = 4, 128, 5e-5, 1e-3


@dataclass
class Job:
    example: str
    model: str
    text: str

    def command(self, *flags: str) -> list[str]:
        usual = [f"--batch={ROWS}", f"--length={LENGTH}", f"--lr={RATE}", "--json"]
        return [self.example, f"--model={self.model}", f"--text={self.text}", *usual, *flags]

    def run(self, *flags: str) -> tuple[float, float, list[float]]:
        output = subprocess.run(self.command(*flags), stdout=subprocess.PIPE, check=True).stdout
        summary = json.loads(output.splitlines()[-1])
        return summary["first_loss"], summary["final_loss"], summary["losses"]

    def kill_after(self, step: int, *flags: str) -> None:
        """Kills rank 0. The stages end by themselves, and that closes the pipe."""
        with subprocess.Popen(self.command(*flags), stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout or []:
                if line.startswith(f"step {step}/"):
                    run.kill()

    def batch(self, step: int) -> torch.Tensor:
        """The example's passages, each with the token after it."""
        text = Path(self.text).read_text()
        tokens = torch.tensor(AutoTokenizer.from_pretrained(self.model).encode(text, verbose=False))
        starts = [(step * ROWS + row) * LENGTH % (len(tokens) - LENGTH) for row in range(ROWS)]
        return torch.stack([tokens[start : start + LENGTH + 1] for start in starts])


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    logits = model(batch[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def load(name: str) -> torch.nn.Module:
    """The model, in evaluation mode and so without dropout."""
    model, report = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"]:
        sys.exit(f"{name} lacks {report['missing_keys']}")
    return model.eval()


def train(job: Job, steps: int) -> list[float]:
    model, losses = load(job.model), []
    groups = [
        {"params": [it for it in model.parameters() if it.dim() > 1], "weight_decay": 0.01},
        {"params": [it for it in model.parameters() if it.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE)
    for step in range(steps):
        loss = loss_of(model, job.batch(step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def falls(what: str, before: float, after: float) -> bool:
    print(f"{what}: from {before:.6f} to {after:.6f}")
    return after < before


def agree(what: str, ours: list[float], theirs: list[float]) -> bool:
    differences = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    print(f"{what}: {len(ours)} losses differ by at most {max(differences):.1e}")
    return all(difference < TOLERANCE for difference in differences)


def judge(job: Job, folder: Path) -> list[bool]:
    export, saving = folder / "export", f"--checkpoint={folder / 'checkpoints'}"
    first, final, losses = job.run(f"--export={export}")
    verdicts = [falls("twelve steps on three stages", first, final)]

    _, local_final, local = job.run("--local")
    verdicts.append(agree("beside --local", [*losses, final], [*local, local_final]))

    job.kill_after(5, saving)
    _, resumed_final, resumed = job.run(saving)
    verdicts.append(agree("killed and resumed", [*losses, final], [*resumed, resumed_final]))

    with torch.no_grad():
        before, after = (loss_of(load(str(it)), job.batch(0)).item() for it in (job.model, export))
    verdicts.append(falls("transformers, on the original and on the export", before, after))

    _, _, ours = job.run("--dropout=0", "--steps=5")
    return [*verdicts, agree("without dropout, beside PyTorch", ours, train(job, 5))]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if all(judge(Job(*sys.argv[1:]), Path(scratch))) else "a comparison has failed")
