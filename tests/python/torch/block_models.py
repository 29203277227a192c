"""Small blocks, each with a twin that runs its own code around the same int8 layers."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional

from onepass.torch import quantize, unfuse
from torch_helpers import randomized


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        self.steps, self.counts, self.scribbles = 0, False, False

    def forward(self, x, extra=None):
        if self.counts:
            self.steps += 1
        q = self.q(x)
        if self.scribbles:
            x.mul_(3)
        y = functional.scaled_dot_product_attention(q, self.k(x), self.v(x))
        return y, extra


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm, self.rms = Attention(), nn.LayerNorm(16), nn.RMSNorm(16)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self.half_down, self.drop = nn.Linear(16, 16), nn.Dropout(0.5)
        self.gain, self.seen = 1.0, []

    def mlp(self, x):
        return self.down(functional.gelu(self.up(x)))


class PreNorm(Parts):
    def forward(self, x):
        x = x + self.attention(self.norm(x))[0]
        return x + self.drop(self.mlp(self.rms(x)))


class Scaled(Parts):
    def forward(self, x):
        return x + self.gain * self.mlp(self.norm(x))


def twins(kind):
    """One with its program, and one with the same int8 layers in the stock code."""
    block = randomized(kind())
    quantize(block)
    plain = copy.deepcopy(block)
    unfuse(plain)
    return block, plain


def assert_alike(block, plain, *shapes):
    for seed in range(3):
        results = []
        for module in (block, plain):
            torch.manual_seed(seed)
            random.seed(seed)
            inputs = [torch.randn(shape) for shape in shapes or [(2, 5, 16)]]
            results.append([module(*inputs), inputs])
        torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


class Parallel(Parts):
    def forward(self, x):
        rows = self.norm(x)
        return self.mlp(rows) + self.attention(rows)[0] + x, rows
