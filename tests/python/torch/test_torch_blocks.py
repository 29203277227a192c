"""A block's program must do what its own forward does, however that is written."""

import copy
import gc
import logging
import random
import sys
import types
import weakref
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
        lambda block: setattr(block.norm, "__class__", nn.Tanh),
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
    assert calls == ["run_program"]
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(y, expected) for y in pool.map(block, [x] * 30))


def test_threads_can_trace_while_others_run():
    block, plain = twins(Parallel)
    inputs = [torch.randn(*shape, 16) for shape in ((1, 1), (1, 6), (6, 1), (6, 7))] * 10

    def compare(x):
        torch.testing.assert_close(block(x), plain(x), atol=0.02, rtol=0.02)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(compare), inputs))


GAIN, GAINS, SETTINGS = 1.0, {"mlp": 1.0}, types.SimpleNamespace(gain=1.0)


def helper(x):
    return x


def with_a_closure():
    gain = 1.0

    def change(value):
        nonlocal gain
        gain = value

    class Outside(Parts):
        factor = 1.0

        def __init__(self):
            super().__init__()
            self.config = types.SimpleNamespace(gains=[1.0], inner=types.SimpleNamespace(gain=1.0))

        def forward(self, x):
            own = self.config.gains[0] * self.config.inner.gain * self.factor
            return x + helper(self.mlp(x)) * (GAIN * GAINS["mlp"] * SETTINGS.gain * gain * own)

    return Outside, change


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, *_: patch.setattr(sys.modules[__name__], "GAIN", 3.0),
        lambda patch, *_: patch.setattr(sys.modules[__name__], "helper", torch.tanh),
        lambda patch, *_: patch.setitem(GAINS, "mlp", 3.0),
        lambda patch, *_: patch.setattr(SETTINGS, "gain", 3.0),
        lambda patch, *_: patch.setattr(Parts, "mlp", lambda self, x: self.half_down(x)),
        lambda patch, kind, *_: patch.setattr(kind, "factor", 3.0),
        lambda _patch, _kind, set_gain, _: set_gain(3.0),
        lambda _patch, _kind, _set, block: block.config.gains.__setitem__(0, 3.0),
        lambda _patch, _kind, _set, block: setattr(block.config.inner, "gain", 3.0),
    ],
)
def test_a_change_to_what_its_code_reads_is_seen(change, monkeypatch):
    kind, set_gain = with_a_closure()
    (block, plain), x = twins(kind), torch.randn(2, 5, 16)
    with kernel_calls() as calls:
        before = block(x)
    assert calls == ["run_program"]
    for module in (block, plain):
        change(monkeypatch, kind, set_gain, module)
    assert not torch.allclose(block(x), before, atol=0.02)
    assert_alike(block, plain)


def test_hooks_and_changes_that_are_undone_need_no_new_trace(caplog):
    block, x = twins(PreNorm)[0], torch.randn(2, 5, 16)
    expected = block(x)
    with caplog.at_level(logging.INFO, "onepass.torch"):
        for module in (block, block.attention.q):
            with module.register_forward_hook(halve):
                assert not torch.equal(block(x), expected)
            assert torch.equal(block(x), expected)
        block(torch.randn(7, 31, 16))
        assert not caplog.messages
        for epsilon in (0.123, 1e-5, 0.123):
            block.norm.eps = epsilon
            block(x)
    assert caplog.messages == ["PreNorm runs as a program"]


def test_code_that_keeps_changing_is_traced_only_so_often(caplog, monkeypatch):
    monkeypatch.setattr("onepass.torch._blocks.runner._MOST_TRACES", 2)
    block, plain = twins(Scaled)
    with caplog.at_level(logging.INFO, "onepass.torch"):
        for gain in range(4):
            block.gain = plain.gain = 1.01 + gain
            assert_alike(block, plain)
    assert len(caplog.messages) == 2
    assert "traced no more" in caplog.messages[1]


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


def test_a_trace_keeps_no_model_alive():
    class Closes(Parts):
        def __init__(self):
            super().__init__()
            self.activation = lambda x: x * self.gain

        def forward(self, x):
            return self.activation(self.mlp(x))

    for kind in (PreNorm, Closes):
        block = twins(kind)[0]
        block(torch.randn(2, 5, 16))
        weight = weakref.ref(block.norm.weight)
        del block
        gc.collect()
        assert weight() is None
