"""Tensors without plain storage: under torch.func, and PyTorch's tensors of zeros."""

import copy

import pytest
import torch
from torch import func, nn

import onepass
import onepass.torch

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
OUTSIDE = torch.linspace(-1, 1, 3 * 4 * 64).view(3, 4, 64).sin()


def zeros(x):
    return torch._efficientzerotensor(x.shape)


def functional(call, x):
    y = call(torch._to_functional_tensor(x)[1:])
    return torch._from_functional_tensor(y)


FORWARD = {
    "functionalize": lambda call, x: func.functionalize(call)(x),
    "functionalize a view": lambda call, x: func.functionalize(lambda a: call(a[1:]))(x),
    "functionalize a write": lambda call, x: func.functionalize(lambda a: call(a.clone().mul_(2)))(
        x
    ),
    "functional, outside a transform": functional,
    "vmap": lambda call, x: func.vmap(call)(torch.stack([x, -x])),
    "zeros": lambda call, x: call(zeros(x)),
    "a view of zeros": lambda call, x: call(zeros(x)[1:]),
}
GRADIENTS = {
    "grad": lambda call, x: func.grad(lambda a: call(a[1:]).sin().sum())(x),
    "grad beside plain tensors": lambda call, x: func.grad(lambda a: (a * call(OUTSIDE)).sum())(x),
    "jvp": lambda call, x: func.jvp(call, (x,), (x.cos(),))[1],
}
MODULES = {
    "LayerNorm": lambda: nn.LayerNorm(64),
    "RMSNorm": lambda: nn.RMSNorm(64),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "InstanceNorm": lambda: nn.InstanceNorm1d(4),
    "GRU": lambda: nn.GRU(64, 64),
}


def outcome(transform, module):
    def call(x):
        y = module(x)
        return y[0] if isinstance(y, tuple) else y

    try:
        return transform(call, OUTSIDE.clone())
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize("transform", FORWARD | GRADIENTS)
@pytest.mark.parametrize("name", MODULES)
def test_a_fused_module_does_as_stock(name, transform):
    stock = MODULES[name]().requires_grad_(False)
    fused = copy.deepcopy(stock)
    onepass.torch.fuse(fused)
    assert type(fused) is not type(stock)
    found, expected = (outcome((FORWARD | GRADIENTS)[transform], each) for each in (fused, stock))
    assert found == expected if isinstance(expected, str) else torch.equal(found, expected)


def test_weights_without_storage_do_as_stock():
    norm = nn.LayerNorm(64).requires_grad_(False)
    onepass.torch.fuse(norm)
    weights = torch.randn(2, 64)
    call = func.functionalize(lambda w: func.functional_call(norm, {"weight": w[1]}, OUTSIDE))
    assert torch.equal(call(weights), nn.functional.layer_norm(OUTSIDE, (64,), weights[1]))


@pytest.mark.parametrize("transform", FORWARD)
def test_a_function_and_an_int8_layer_give_what_they_do_for_plain_tensors(transform, no_grad):
    layers = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    onepass.torch.quantize(layers)
    assert type(layers[0]) is not nn.Linear
    for call in (onepass.layer_norm, layers):
        seen = FORWARD[transform](lambda x: x + torch.zeros(()), OUTSIDE)
        torch.testing.assert_close(FORWARD[transform](call, OUTSIDE), call(seen + 0.0))


@pytest.mark.parametrize("transform", FORWARD)
def test_what_cannot_take_them_says_so(transform):
    layer = onepass.QuantizedLinear(torch.ones(4, 64))
    for call in (layer, lambda x: onepass.layer_norm(OUTSIDE[: len(x)], out=x)):
        with pytest.raises(TypeError, match="must be a tensor with its own memory"):
            FORWARD[transform](call, OUTSIDE.clone())
