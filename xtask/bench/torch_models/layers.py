"""One layer's forward and backward pass, at the sizes of GPT-2 on 4 by 128 tokens."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH, LENGTH, WIDTH, HEADS, VOCABULARY = 4, 128, 768, 12, 50257
FEWEST_LAPS = 3

Layer = Callable[[Tensor], Tensor]


def attention(packed: Tensor, heads: int = HEADS) -> Tensor:
    query, key, value = packed.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    return mixed.transpose(1, 2).flatten(2)


def rotary() -> Layer:
    pairs = WIDTH // HEADS // 2
    angles = torch.outer(torch.arange(LENGTH), 1e4 ** (-torch.arange(pairs) / pairs))[:, None]
    sines, cosines = angles.sin(), angles.cos()

    def turn(x: Tensor) -> Tensor:
        a, b = x.unflatten(2, (HEADS, -1)).chunk(2, dim=-1)
        return torch.cat([a * cosines - b * sines, a * sines + b * cosines], dim=-1).flatten(2)

    return turn


def cross_entropy() -> Layer:
    labels = torch.randint(VOCABULARY, (BATCH * LENGTH,))
    return lambda x: functional.cross_entropy(x.flatten(0, 1), labels)


# How to make each layer, and its input's shape after the batch.
LAYERS: dict[str, tuple[Callable[[], Layer], tuple[int, ...]]] = {
    "linear": (partial(nn.Linear, WIDTH, 4 * WIDTH), (LENGTH, WIDTH)),
    "gelu": (nn.GELU, (LENGTH, 4 * WIDTH)),
    "gelu-tanh": (partial(nn.GELU, "tanh"), (LENGTH, 4 * WIDTH)),
    "silu": (nn.SiLU, (LENGTH, 4 * WIDTH)),
    "softmax": (partial(nn.Softmax, -1), (HEADS, LENGTH, LENGTH)),
    "norm": (partial(nn.LayerNorm, WIDTH), (LENGTH, WIDTH)),
    "rms-norm": (partial(nn.RMSNorm, WIDTH, 1e-6), (LENGTH, WIDTH)),
    "rotary": (rotary, (LENGTH, WIDTH)),
    "attention": (lambda: attention, (LENGTH, 3 * WIDTH)),
    "dropout": (partial(nn.Dropout, 0.1), (LENGTH, WIDTH)),
    "cross-entropy": (cross_entropy, (LENGTH, VOCABULARY)),
}


def pass_millis(name: str, seconds: float) -> float:
    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(BATCH, *shape, requires_grad=True)
    leaves = [x, *(layer.parameters() if isinstance(layer, nn.Module) else [])]
    seed = torch.randn_like(layer(x))

    def laps(length: float) -> list[float]:
        times: list[float] = []
        while len(times) < FEWEST_LAPS or sum(times) < length:
            start = time.perf_counter()
            for leaf in leaves:
                leaf.grad = None
            layer(x).backward(seed)
            times.append(time.perf_counter() - start)
        return times

    laps(seconds / 3)
    median = statistics.median(laps(seconds))
    assert x.grad is not None and 0 < x.grad.abs().sum() < torch.inf
    return median * 1e3
