"""The operators in PyTorch's own terms, in float32. Only backward passes run them.

Each has the name of its operator, and takes the arguments that `torch.ops.onepass` gives that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x.float() if other is None else x.float() + other.float()


def _affine(x: Tensor, gamma: Tensor | None, offset: float, beta: Tensor | None) -> Tensor:
    return _plus(x * ((1 if gamma is None else gamma.float()) + offset), beta)


def _normalized(x: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, the mean and the variance."""
    axes = list(range(axis % x.dim(), x.dim()))
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    variance = centred.square().mean(axes, keepdim=True)
    y = centred * torch.rsqrt(variance + epsilon)
    for _ in axes:  # PyTorch 2.10 cannot squeeze several axes of a DTensor at once.
        mean, variance = mean.squeeze(-1), variance.squeeze(-1)
    return y, mean, variance


def layer_norm(
    x: Tensor, gamma: Any, beta: Any, epsilon: float, axis: int, offset: float, _: Any
) -> tuple[Tensor, ...]:
    y, mean, variance = _normalized(x.float(), axis, epsilon)
    return _affine(y, gamma, offset, beta), mean, variance


def rms_norm(x: Tensor, gamma: Any, epsilon: float, axis: int, offset: float, _: Any) -> Tensor:
    x = x.float()
    mean_square = x.square().mean(list(range(axis % x.dim(), x.dim())), keepdim=True)
    return _affine(x * torch.rsqrt(mean_square + epsilon), gamma, offset, None)


def add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Any, beta: Any, bias: Any, epsilon: float, offset: float, _: Any
) -> tuple[Tensor, Tensor]:
    x = _plus(_plus(x1, x2), bias)
    return layer_norm(x, gamma, beta, epsilon, -1, offset, None)[0], x


def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Any, bias: Any, epsilon: float, offset: float, _: Any
) -> tuple[Tensor, Tensor]:
    x = _plus(_plus(x1, x2), bias)
    return rms_norm(x, gamma, epsilon, -1, offset, None), x


def group_norm(
    x: Tensor,
    num_groups: int,
    gamma: Any,
    beta: Any,
    bias: Any,
    epsilon: float,
    offset: float,
    activation: str | None,
) -> tuple[Tensor, ...]:
    def spread(vector: Any) -> Any:
        return None if vector is None else vector.reshape(*vector.shape, *[1] * (x.dim() - 2))

    groups = _plus(x, spread(bias)).unflatten(1, (num_groups, x.shape[1] // num_groups))
    y, mean, variance = _normalized(groups, 2, epsilon)
    y = _affine(y.flatten(1, 2), spread(gamma), offset, spread(beta))
    return ACTIVATIONS[activation](y), mean, variance


def gated_activation(
    x: Tensor, bias: Any, activation: str, gate: str, up: Any, up_bias: Any
) -> Tensor:
    x = _plus(x, bias)
    if up is None:
        x, up = x.chunk(2, -1)[:: 1 if gate == "first" else -1]
    return ACTIVATIONS[activation](x) * _plus(up, up_bias)


def bias_gate_gelu(x: Tensor, bias: Any) -> Tensor:
    return gated_activation(x, bias, "gelu_tanh", "first", None, None)
