"""A block's trace is kept, and shared by threads, until something that it read changes."""

import gc
import logging
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from block_models import Parallel, Parts, PreNorm, Scaled, assert_alike, twins
from torch_helpers import kernel_calls

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:onepass")]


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
