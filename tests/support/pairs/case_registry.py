"""The registry of cases, and the models and helpers that they share."""

import math

import torch
import torch.nn.functional as F
from torch import nn

F64, F32, BF16, F16 = torch.float64, torch.float32, torch.bfloat16, torch.float16


BOTH_FLOAT32, MIXED_PRECISION, BOTH_BFLOAT16 = [(F32, F32)], [(F32, BF16)], [(BF16, BF16)]


CASES = {}


def register_case(kind, dtypes, **expected):
    def register_function(function):
        CASES[function.__name__] = (function, kind, dtypes, expected)
        return function

    return register_function


def register_fault(dtypes=BOTH_FLOAT32 + MIXED_PRECISION, **expected):
    return register_case("fault", dtypes, **expected)


def register_healthy(dtypes=BOTH_FLOAT32 + MIXED_PRECISION):
    return register_case("healthy", dtypes)


def register_unrelated():
    return register_case("unrelated", BOTH_FLOAT32)


def make_random(dtype, *shape, scale=1.0):
    return (torch.randn(*shape) * scale).to(dtype)


def make_weights(dtype, count, size=32):
    return [make_random(dtype, size, size, scale=size**-0.5) for _ in range(count)]


def build_mlp(dtype, activation=nn.ReLU):
    return nn.Sequential(
        nn.Linear(32, 32),
        activation(),
        nn.Linear(32, 32),
        activation(),
        nn.Linear(32, 32),
        activation(),
        nn.Linear(32, 8),
    ).to(dtype)


def build_convnet(dtype):
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 8),
    )
    for norm in (net[1], net[5]):
        norm.running_mean.normal_(0, 0.3)
        norm.running_var.uniform_(0.5, 1.5)
        norm.weight.data.uniform_(0.5, 1.5)
    return net.to(dtype)


def split_heads(x, count=4):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def merge_heads(x):
    return x.transpose(1, 2).flatten(2)


def compute_causal_attention(q, k, v):
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + k.shape[-2] - q.shape[-2])
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(32), nn.LayerNorm(32)
        self.q, self.k, self.v, self.o = (nn.Linear(32, 32) for _ in range(4))
        self.ff = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.attend = compute_causal_attention

    def forward(self, x, cache=None):
        h = self.norm1(x)
        q, k, v = split_heads(self.q(h)), split_heads(self.k(h)), split_heads(self.v(h))
        if cache is not None:
            if cache:
                k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
            cache[:] = k, v
        x = x + self.o(merge_heads(self.attend(q, k, v)))
        return x + self.ff(self.norm2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.pos = nn.Embedding(50, 32), nn.Embedding(32, 32)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 50)

    def forward(self, ids, positions=None, caches=(None, None)):
        x = self.embed(ids) + self.pos(torch.arange(ids.shape[1]) if positions is None else positions)
        for block, cache in zip(self.blocks, caches):
            x = block(x, cache)
        return self.head(self.norm(x))


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 32)) for _ in range(4))

    def route(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(2)
        return gates / gates.sum(-1, keepdim=True), chosen

    def forward(self, x):
        gates, chosen = self.route(x)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, slot = torch.where(chosen == index)
            if len(rows):
                out.index_add_(0, rows, expert(x[rows]) * gates[rows, slot, None])
        return x + out


def make_batches(dtype, count, *shape):
    return [(make_random(dtype, 16, *(shape or (32,))), torch.randint(8, (16,))) for _ in range(count)]


def make_training_loop(model, optimizer, data, scheduler=None, loss=F.cross_entropy):
    def run_training():
        for x, y in data:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()

    return run_training


KERNEL_SETTINGS = {"gain": 1.0, "skip_tail": False}


@torch.library.custom_op("pairs::swiglu", mutates_args=())
def swiglu(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = F.silu(a.float()) * b.float() * KERNEL_SETTINGS["gain"]
    if KERNEL_SETTINGS["skip_tail"]:
        out[-1, -4:] = 0
    return out.to(a.dtype)
