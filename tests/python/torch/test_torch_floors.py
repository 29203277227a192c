"""A floor after a linear layer is no ReLU, however low it is."""

import pytest
import torch
from torch import nn

import onepass.torch

pytestmark = pytest.mark.usefixtures("no_grad")


class Floor(nn.Module):
    def __init__(self, least):
        super().__init__()
        self.least = least

    def forward(self, x):
        return x.clamp(min=self.least)


class Gated(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(8, 8) for _ in range(3))
        self.act_fn = activation

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.parametrize("least", [1e-8, 1e-30])
def test_an_int8_layer_keeps_its_floor(least):
    model = nn.Sequential(nn.Linear(8, 64), Floor(least))
    onepass.torch.quantize(model)
    assert model(torch.randn(4, 8)).min() == torch.tensor(least)


@pytest.mark.parametrize(("least", "count"), [(0.0, 1), (1e-8, 0), (1e-30, 0)])
def test_a_gate_with_a_floor_is_not_fused(least, count):
    assert len(onepass.torch.fuse(Gated(Floor(least))).fused) == count
