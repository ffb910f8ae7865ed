"""Writes pytorch.json: what PyTorch's optimizers make of the problem in arithmetic.rs.

Run it in this folder: python pytorch.py
"""

import json

import torch
from torch import optim
from torch.optim import lr_scheduler as schedules

STEPS = 12


def train(rule, schedule=None, norm_limit=None):
    index = torch.arange(6, dtype=torch.float64)
    parts = [part.clone().requires_grad_() for part in (index + 0.5).cos().split(3)]
    optimizer = rule(parts)
    schedule = schedule and schedule(optimizer)
    for step in range(STEPS):
        inputs, targets = (index * step + 1).sin(), (index * 2 + step).cos()
        optimizer.zero_grad()
        (torch.cat(parts) * inputs - targets).square().sum().backward()
        if norm_limit:
            torch.nn.utils.clip_grad_norm_(parts, norm_limit)
        optimizer.step()
        if schedule:
            schedule.step()
    return torch.cat(parts).tolist()


def rule(kind, lr, **settings):
    return lambda parts: kind(parts, lr=lr, **settings)


def warm_cosine(optimizer):
    warmup = schedules.LinearLR(optimizer, 1 / 4, total_iters=3)
    cosine = schedules.CosineAnnealingLR(optimizer, 8, eta_min=0.01)
    return schedules.SequentialLR(optimizer, [warmup, cosine], [4])


unusual = dict(betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)
sgd = rule(optim.SGD, 0.1)
runs = {
    "sgd": train(sgd),
    "sgd decay": train(rule(optim.SGD, 0.1, weight_decay=0.1)),
    "sgd momentum": train(rule(optim.SGD, 0.1, momentum=0.9, dampening=0.2, weight_decay=0.1)),
    "sgd nesterov": train(rule(optim.SGD, 0.1, momentum=0.9, nesterov=True)),
    "adagrad": train(rule(optim.Adagrad, 0.1)),
    "adagrad unusual": train(
        rule(optim.Adagrad, 0.1, lr_decay=0.1, initial_accumulator_value=0.5, eps=1e-3, weight_decay=0.1)
    ),
    "adadelta": train(rule(optim.Adadelta, 1.0)),
    "adadelta unusual": train(rule(optim.Adadelta, 0.5, rho=0.7, eps=1e-3, weight_decay=0.1)),
    "adam": train(rule(optim.Adam, 0.1)),
    "adam unusual": train(rule(optim.Adam, 0.1, **unusual)),
    "adamw": train(rule(optim.AdamW, 0.1)),
    "adamw unusual": train(rule(optim.AdamW, 0.1, **unusual)),
    "adamax": train(rule(optim.Adamax, 0.1)),
    "adamax unusual": train(rule(optim.Adamax, 0.1, **unusual)),
    "rmsprop": train(rule(optim.RMSprop, 0.01)),
    "rmsprop centered": train(rule(optim.RMSprop, 0.01, centered=True)),
    "rmsprop momentum": train(rule(optim.RMSprop, 0.01, momentum=0.5)),
    "rmsprop unusual": train(
        rule(optim.RMSprop, 0.01, alpha=0.8, eps=1e-3, momentum=0.5, centered=True, weight_decay=0.1)
    ),
    "rprop": train(rule(optim.Rprop, 0.1)),
    "rprop unusual": train(rule(optim.Rprop, 0.1, etas=(0.3, 2.0), step_sizes=(0.02, 0.15))),
    "stairs": train(sgd, lambda optimizer: schedules.StepLR(optimizer, 5, 0.5)),
    "linear": train(sgd, lambda optimizer: schedules.LinearLR(optimizer, 1.0, 0.2, 8)),
    "clipped": train(sgd, norm_limit=2.5),
    "adamw warm cosine clipped": train(rule(optim.AdamW, 0.1), warm_cosine, 2.5),
}
lines = [f"  {json.dumps(name)}: {json.dumps(values)}" for name, values in runs.items()]
with open("pytorch.json", "w") as file:
    file.write("{\n" + ",\n".join(lines) + "\n}\n")
