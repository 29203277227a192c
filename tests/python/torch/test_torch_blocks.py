"""A block's program must do what its own forward does, however that is written."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import onepass.torch
from block_models import Attention, Parallel, Parts, PreNorm, Scaled, assert_alike, twins
from onepass.torch import quantize, unfuse
from torch_helpers import kernel_calls, randomized

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:onepass")]
LOG = []


class Halves(Parts):
    def forward(self, x):
        up, gate = self.up(self.rms(x)).chunk(2, dim=-1)
        return self.half_down(up * functional.silu(gate)) + x


class HiddenIsReturned(Parts):
    def forward(self, x):
        hidden = torch.relu(self.up(self.norm(x)))
        return self.down(hidden), hidden


class Broadcasts(Parts):
    def forward(self, x, other):
        return self.mlp(self.norm(other + x)) + other


class AsksIfNone(Parts):
    def forward(self, x):
        y, extra = self.attention(self.norm(x))
        return self.mlp(y) if extra is None else y


class AsksForATuple(Parts):
    def forward(self, x):
        y = self.attention(self.norm(x))
        return self.mlp(y[0] if isinstance(y, tuple) else y)


class ReadsItsChild(Parts):
    def __init__(self):
        super().__init__()
        self.attention.counts = True

    def forward(self, x):
        return self.mlp(self.attention(self.norm(x))[0]) * self.attention.steps


class Counts(Parts):
    def forward(self, x):
        self.gain += 1
        return self.mlp(x) * self.gain


class Remembers(Parts):
    def forward(self, x):
        self.seen.append(x)
        return self.mlp(x) * len(self.seen)


class Logs(Parts):
    def forward(self, x):
        LOG.append(x.shape)
        return self.mlp(x)


class Draws(Parts):
    def forward(self, x):
        return self.mlp(x) * float(torch.rand(()))


class AddsInPlace(Parts):
    def forward(self, x):
        x += self.mlp(x)
        return x


class Branches(Parts):
    def forward(self, x):
        return self.mlp(x) if x.sum() > 0 else x


class Optional(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[1] > 100 else None


class AsksIfItsChildGaveNone(Parts):
    def __init__(self):
        super().__init__()
        self.bias = Optional()

    def forward(self, x):
        bias = self.bias(x)
        return self.mlp(x if bias is None else x + bias)


class ConvertsItsMask(Parts):
    def forward(self, x, mask):
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -3.0)
        return self.mlp(self.norm(x)) + mask


class Slices(Parts):
    def forward(self, x, count):
        return self.mlp(self.attention(x)[0][:count])


class Shifting(Attention):
    def forward(self, x, extra=None):
        if extra is not None:
            x += extra
        return super().forward(x)


class HandsOnAShift(Parts):
    def __init__(self):
        super().__init__()
        self.attention, self.shift = Shifting(), nn.Softplus(0.1)

    def forward(self, x):
        return self.mlp(self.attention(self.norm(x), self.shift(x))[0])


class Doubled(onepass.torch.nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class SizedByAnInteger(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps, self.normalized_shape = nn.Parameter(torch.ones(16)), 1e-6, 16

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class OwnNorms(PreNorm):
    def __init__(self):
        super().__init__()
        self.norm, self.rms = Doubled(16), SizedByAnInteger()


class Prints(Parts):
    def forward(self, x):
        print("called")
        return self.mlp(x)


class Rolls(Parts):
    def forward(self, x):
        return self.mlp(x) * random.random()


class CountsInItsClass(Parts):
    calls = 0

    def forward(self, x):
        CountsInItsClass.calls += 1
        return self.mlp(x)


FOLLOWED = [
    OwnNorms, PreNorm, Parallel, Scaled, Halves, HiddenIsReturned, AsksIfItsChildGaveNone,
    AsksIfNone, AsksForATuple,
]  # fmt: skip
OTHERS = [
    HandsOnAShift, ReadsItsChild, Counts, Remembers, Logs, Draws, AddsInPlace, Branches, Prints,
    Rolls, CountsInItsClass,
]  # fmt: skip


@pytest.mark.parametrize("kind", FOLLOWED + OTHERS)
def test_it_does_what_its_own_code_does(kind, capsys):
    LOG.clear()
    block, plain = twins(kind)
    assert not LOG
    assert not capsys.readouterr().out
    assert kind is not CountsInItsClass or kind.calls == 0
    assert_alike(block, plain)
    assert block.attention.steps == plain.attention.steps
    assert len(LOG) == 6 * (kind is Logs)
    with kernel_calls() as calls:
        block(torch.randn(2, 5, 16))
    assert (calls == ["run_program"]) == (kind in FOLLOWED)


@pytest.mark.parametrize(
    ("kind", "others"),
    [(ConvertsItsMask, [torch.ones(16), torch.arange(16) > 7]), (Slices, [1, 2])],
)
def test_arguments_that_steer_the_code(kind, others):
    block, plain = twins(kind)
    x = torch.randn(2, 5, 16)
    for other in others:
        torch.testing.assert_close(block(x, other), plain(x, other), atol=0.02, rtol=0.02)


def test_terms_that_broadcast():
    assert_alike(*twins(Broadcasts), (2, 5, 16), (16,))
    assert_alike(*twins(Broadcasts), (1, 16), (2, 5, 16))


def test_rows_that_are_changed_between_projections_are_not_shared():
    block = randomized(PreNorm())
    block.attention.scribbles = True
    quantize(block)
    plain = copy.deepcopy(block)
    unfuse(plain)
    with torch.inference_mode():
        assert_alike(block, plain)


@pytest.mark.parametrize(
    "view",
    [
        lambda gains: gains.view(-1),
        lambda gains: gains.view_as(gains.new_empty(10)),
        lambda gains: gains.as_strided((10,), (1,)),
    ],
)
def test_a_view_of_an_argument_does_not_rely_on_the_strides_of_the_trace(view):
    class Gated(Parts):
        def forward(self, x, gains):
            shift = view(gains.contiguous()).view(2, 5, 1).repeat(1, 1, 16)
            return x + self.mlp(self.norm(x)) + shift

    block, plain = twins(Gated)
    x = torch.randn(2, 5, 16)
    for gains in (torch.randn(5, 2), torch.randn(2, 5).t()):
        torch.testing.assert_close(block(x, gains), plain(x, gains), atol=0.02, rtol=0.02)


def test_the_trace_of_code_that_makes_windows_stops_early():
    class Windows(Parts):
        def forward(self, x):
            for window in (3, 4, 7):
                x = functional.pad(x, (0, 0, 0, (window - x.shape[1] % window) % window))
            return x + self.mlp(self.norm(x))

    assert "into windows or blocks" in str(quantize(Windows().eval()))
