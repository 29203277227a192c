"""Skipped padding cannot be seen: by hooks, writes, gradients, threads or pickles."""

import copy
import inspect
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from onepass.torch import fuse, quantize, unfuse
from onepass.torch._padding.recipes import Snapshot
from padding_models import (
    MASKED_POOLS,
    OPTIONS,
    OTHER_POOLS,
    RIGHT,
    TOKENS,
    WITHIN_TOKENS,
    X,
    attention_pool,
    build,
    close,
    converted,
    first_token,
    headed,
    rows_computed,
    skipping,
    states,
)

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ["BertModel", "MPNetModel"])
def test_hidden_states_and_what_hooks_keep_are_plain(name, option):
    stock, kept = build(name), []
    model = converted(stock, skip_padding=option)
    model.encoder.layer[0].register_forward_hook(lambda *given: kept.append(given[2]))
    states = model(TOKENS, RIGHT, output_hidden_states=True).hidden_states
    expected = stock(TOKENS, RIGHT, output_hidden_states=True).hidden_states
    assert pytree.tree_leaves(kept)[0] is states[1]
    for found, right in zip(states[1:], expected[1:], strict=True):
        close(found, right * RIGHT[..., None] if option else right)
        assert not vars(found)
        assert torch.equal(nn.Parameter(found), found)
        assert torch.equal(torch.from_dlpack(torch.utils.dlpack.to_dlpack(found)), found)


@pytest.mark.parametrize("option", [None, True])
@pytest.mark.parametrize(
    "look",
    [
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(np.from_dlpack(x)),
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.deepcopy,
        lambda x: nn.Parameter(x).flip(1),
        lambda x: torch.empty(x.shape).copy_(x),
        lambda x: torch.stack([x, x]),
        lambda x: torch.jit._trace.trace(torch.flipud, X)(x),
        lambda x: torch.compile(lambda y: y.cumsum(1), backend="eager")(x),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_any_other_use_sees_right_values(look, option):
    found = skipping(fuse, option)(X, RIGHT, lambda m, x, mask: look(x))
    close(found, headed()(X, RIGHT, lambda m, x, mask: look(x)), 1e-5)


def write_a_view(x, keys):
    x[:, 0].mul_(3)
    return x


def write_after_a_view(m, x, mask):
    view, first, double = x[..., :5], x[:, 0], x * 2
    x += 1
    return view + double[..., :5] + first[:, None, :5]


def write_an_operand(m, x, mask):
    term = torch.ones(x.shape)
    total = x + term
    term.zero_()
    return total


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("head", "between"),
    [
        (lambda m, x, mask: x, write_a_view),
        (lambda m, x, mask: x, lambda x, keys: x.mul_(2)),
        (lambda m, x, mask: x, lambda x, keys: (keys[0, ..., 2:].fill_(False), x)[1]),
        (lambda m, x, mask: x, lambda x, keys: (keys.fill_(True), x * 2)[1]),
        (lambda m, x, mask: x.transpose_(0, 1)[:, 0] * 2, lambda x, keys: x),
        (write_after_a_view, lambda x, keys: x),
        (write_an_operand, lambda x, keys: x),
    ],
)
def test_changes_in_place(head, between, mode):
    with mode():
        close(skipping(fuse)(X, RIGHT, head, between), headed()(X, RIGHT, head, between), 1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_input_and_a_mask_that_are_written_before_the_padding_is_read(mode):
    def spoil(m, x, mask):
        given.zero_()
        mask.fill_(True)
        return x

    with mode():
        given = X.clone()
        found = skipping(fuse)(given, RIGHT.bool(), spoil)
    close(found, headed()(X, RIGHT, lambda m, x, mask: x), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[:1].expand(5, 7)])
def test_a_snapshot_lasts_until_its_source_is_written(view, dtype):
    source = RIGHT.to(dtype)
    snapshot = Snapshot(view(source))
    assert snapshot.is_current()
    source[0, 3] = 0
    assert not snapshot.is_current()
    assert torch.equal(snapshot.copy, view(RIGHT.to(dtype)))


def test_a_long_chain_neither_recurses_nor_holds_its_steps():
    steps = []

    def head(m, x, mask):
        for _ in range(sys.getrecursionlimit() + 9):
            x = -x
            steps.append(weakref.ref(x.pending.dense()) if hasattr(x, "pending") else lambda: None)
        assert not any(step() is not None for step in steps[:-1])
        return x

    close(skipping(fuse)(X, RIGHT, head), headed()(X, RIGHT, head), 1e-5)


def test_a_hook_that_stops_the_model_keeps_a_plain_tensor():
    kept = []

    def stop(m, x, mask):
        kept.append(x)
        raise StopIteration

    for model in (skipping(fuse), headed()):
        with pytest.raises(StopIteration):
            model(X, RIGHT, stop)
    close(*kept, 1e-5)
    assert type(headed(fuse)(X, RIGHT, lambda m, x, mask: x)) is torch.Tensor


def test_a_layer_on_its_own():
    keys = RIGHT.bool()[:, None, None]
    expected = states(headed().layers[0](X, keys))
    close(states(headed(quantize, None).layers[0](X, keys)), expected)
    close(states(headed(quantize, True).layers[0](X, keys)), expected * RIGHT[..., None])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.flip(1) * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(1) * 2


@pytest.mark.parametrize("option", [None, True])
def test_without_no_grad_it_skips_and_refuses_a_backward_pass(option):
    def pooled(m, x, mask):
        return MASKED_POOLS[4](m, m.linear(m.norm(m.dropout(x))), mask)

    heads = pooled, first_token, OTHER_POOLS[5], WITHIN_TOKENS[0], lambda m, x, _: Doubled.apply(x)
    for head in heads:
        expected = skipping(quantize, option)(X, RIGHT, head)
        model = skipping(quantize, option)
        with torch.enable_grad(), rows_computed() as rows:
            found = model(X, RIGHT, head)
            with pytest.raises(RuntimeError, match="no gradient"):
                found.sum().backward()
        close(found, expected, 1e-6)
        assert rows == [15, 15] or head not in heads[:2]


def test_a_head_on_a_frozen_encoder_gets_right_gradients():
    def head(m, x, mask):
        return (m.norm(x) @ m.weight).tanh().mean(1) + (x * scale).sum(1)

    gradients = []
    for model in (copy.deepcopy(headed()), copy.deepcopy(headed(fuse))):
        model.layers.requires_grad_(False)
        model(X, RIGHT, first_token)
        scale = RIGHT[..., None].float().requires_grad_()
        with torch.enable_grad():
            loss = model(X, RIGHT, head).square().sum()
            gradients.append(torch.autograd.grad(loss, [model.weight, model.norm.weight, scale]))
    for expected, found in zip(*gradients, strict=True):
        close(found, expected, 1e-4)


def test_threads_share_a_model():
    model, results = headed(fuse), {}
    heads = [first_token, OTHER_POOLS[5], WITHIN_TOKENS[0], attention_pool]

    def work(head):
        with torch.inference_mode():
            results[head] = [model(X, RIGHT, head) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(head,)) for head in heads]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for head in heads:
        for found in results[head]:
            close(found, headed()(X, RIGHT, head), 1e-4)


def test_scopes_cannot_be_seen_and_are_undone():
    stock = build("BertForSequenceClassification")
    model = converted(stock, fuse, skip_padding=None)
    assert (str(model), str(type(model))) == (str(stock), str(type(stock)))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert model.config_class is stock.config_class
    assert type(model) is not type(stock)
    # start_multi_process_pool sends a class method to its workers.
    assert pickle.loads(pickle.dumps(type(model).from_pretrained)) == type(stock).from_pretrained
    unfuse(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))


@pytest.mark.parametrize("option", OPTIONS)
def test_a_pickle_keeps_the_option(option):
    stock = build("BertModel")
    model = pickle.loads(pickle.dumps(converted(stock, skip_padding=option)))
    expected = stock(TOKENS, RIGHT)[0]
    with rows_computed() as rows:
        close(model(TOKENS, RIGHT)[0], expected * RIGHT[..., None] if option else expected)
    assert rows == [15 if option else 21] * 2


def test_a_pickle_without_scopes_keeps_its_zeros():
    """0.1.0 saved the option on each layer, and left the modules around them alone."""
    stock = build("BertModel")
    model = converted(stock, skip_padding=False)
    for layer in model.encoder.layer:
        vars(layer).update(_onepass_skips_padding=True, _onepass_feeds_a_layer=True)
    with rows_computed() as rows:
        found = pickle.loads(pickle.dumps(model))(TOKENS, RIGHT)[0]
    close(found, stock(TOKENS, RIGHT)[0] * RIGHT[..., None])
    assert rows == [15, 15]


@pytest.mark.parametrize("convert", [fuse, quantize])
@pytest.mark.parametrize("option", [1, 0, "auto"])
def test_another_option_is_refused(convert, option):
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
    with pytest.raises(TypeError, match="skip_padding must be None, True or False"):
        convert(model, skip_padding=option)
    assert list(map(type, model)) == [nn.LayerNorm, nn.Linear]
