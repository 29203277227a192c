"""A block's program must do what its own forward does, however that is written."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import onepass.torch
from onepass.torch import quantize, unfuse
from torch_helpers import kernel_calls, randomized

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:onepass")]
LOG = []


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        self.steps, self.scribbles = 0, False

    def forward(self, x, extra=None):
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


class Parallel(Parts):
    def forward(self, x):
        rows = self.norm(x)
        return self.mlp(rows) + self.attention(rows)[0] + x, rows


class Scaled(Parts):
    def forward(self, x):
        return x + self.gain * self.mlp(self.norm(x))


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


FOLLOWED = [OwnNorms, HandsOnAShift, PreNorm, Parallel, Scaled, Halves, HiddenIsReturned]
OTHERS = [
    AsksIfItsChildGaveNone,
    AsksIfNone,
    AsksForATuple,
    ReadsItsChild,
    Counts,
    Remembers,
    Logs,
    Draws,
    AddsInPlace,
]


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
            inputs = [torch.randn(shape) for shape in shapes or [(2, 5, 16)]]
            results.append([module(*inputs), inputs])
        torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("kind", [*FOLLOWED, *OTHERS, Branches])
def test_it_does_what_its_own_code_does(kind):
    LOG.clear()
    block, plain = twins(kind)
    assert not LOG
    assert_alike(block, plain)
    assert block.attention.steps == plain.attention.steps
    assert (type(block) is not kind) == (kind in FOLLOWED)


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


def halve(_module, _inputs, result):
    return result / 2


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "gain", 3.0),
        lambda block: setattr(block.norm, "eps", 5.0),
        lambda block: block.norm.weight.mul_(2),
        lambda block: setattr(block, "down", nn.Sequential(block.down, nn.Tanh())),
        lambda block: setattr(block.up, "bias", nn.Parameter(torch.ones(32))),
        lambda block: block.up.register_forward_hook(halve),
        lambda block: block.attention.k.register_forward_hook(halve),
        lambda block: block.attention.k.register_forward_pre_hook(lambda _, x: x[0] * 4),
        lambda block: block.load_state_dict(Parts().state_dict()),
        lambda block: block.train(),
    ],
)
@pytest.mark.parametrize("kind", [PreNorm, Scaled])
def test_a_change_after_the_first_call_is_seen(kind, change):
    block, plain = twins(kind)
    assert_alike(block, plain)
    for module in (block, plain):
        torch.manual_seed(0)
        change(module)
    assert_alike(block, plain)


def test_threads_can_share_a_block_and_its_input():
    block, x = twins(PreNorm)[0], torch.randn(4, 50, 16)
    with kernel_calls() as calls:
        expected = block(x)
    assert len(calls) == 4
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(y, expected) for y in pool.map(block, [x] * 30))
