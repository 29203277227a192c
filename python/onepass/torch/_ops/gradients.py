"""The backward kernels of the operators. Each function here is the `native` of its namesake."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from onepass import _core

_LIBRARY = torch.library.Library("_onepass_backward", "DEF")


def _present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _dense_like(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in _present(tensors)]


def _kernel(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The result takes the tensors that have gradients, and then the kernel's own arguments.

    It gives a gradient or None for each of those tensors; or None, if the kernel cannot serve.
    """

    def register(kernel: Callable[..., Any]) -> Callable[..., Any]:
        name = kernel.__name__
        schema = torch.library.infer_schema(kernel, mutates_args=())
        _LIBRARY.define(
            name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
        )
        _LIBRARY.impl(name, kernel, "CPU")
        torch.library.register_fake(f"_onepass_backward::{name}", fake, lib=_LIBRARY)
        registered = getattr(torch.ops._onepass_backward, name).default

        def call(sources: Sequence[Any], *arguments: Any) -> list[Any] | None:
            tensors = [each for each in arguments if isinstance(each, Tensor)]
            if all(map(_core.are_plain, tensors)):
                found = iter(kernel(*arguments))
            elif all(isinstance(each, FakeTensor | FunctionalTensor) for each in tensors):
                found = iter(registered(*arguments))
            else:
                return None
            return [None if source is None else next(found) for source in sources]

        return call

    return register


@_kernel(lambda dy, x1, x2, gamma, beta, bias, *_: _dense_like(x1, gamma, beta, bias))
def _norm(
    dy: Tensor, x1: Tensor, x2: Tensor | None, gamma: Tensor | None, beta: Tensor | None,
    bias: Tensor | None, dsum: Tensor | None, is_rms: bool, epsilon: float, axis: int,
    offset: float,
) -> list[Tensor]:  # fmt: skip
    options = is_rms, epsilon, axis, offset
    return _present(
        _core.norm_backward(dy, x1, x2, gamma, bias, dsum, (gamma, beta, bias), *options)
    )


def _any_norm(dy: Any, dsum: Any, x1: Tensor, x2: Any, parameters: Any, *options: Any) -> Any:
    """The gradients of x1, and of the `parameters`: gamma, beta and bias."""
    row = x1.shape[options[2] :]
    if any(each is not None and each.shape != row for each in parameters):
        return None  # Each sample has its own, or it broadcasts along the row.
    if x2 is not None and x2.dtype != x1.dtype:
        return None
    return _norm((x1, *parameters), dy, x1, x2, *parameters, dsum, *options)


def layer_norm(gradients: Any, _: Any, x: Tensor, gamma: Any, beta: Any, *options: Any) -> Any:
    if _present(gradients[1:]):
        return None
    found = _any_norm(gradients[0], None, x, None, (gamma, beta, None), False, *options[:3])
    return found and found[:3]


def rms_norm(gradients: Any, _: Any, x: Tensor, gamma: Any, *options: Any) -> Any:
    found = _any_norm(gradients[0], None, x, None, (gamma, None, None), True, *options[:3])
    return found and found[:2]


def add_layer_norm(gradients: Any, _: Any, x1: Tensor, x2: Tensor, *rest: Any) -> Any:
    *parameters, epsilon, offset, _ = rest
    dy, dsum = (*gradients, None)[:2]
    found = _any_norm(dy, dsum, x1, x2, parameters, False, epsilon, -1, offset)
    return found and [found[0], *found]


def add_rms_norm(gradients: Any, _: Any, x1: Tensor, x2: Tensor, *rest: Any) -> Any:
    gamma, bias, epsilon, offset, _ = rest
    dy, dsum = (*gradients, None)[:2]
    found = _any_norm(dy, dsum, x1, x2, (gamma, None, bias), True, epsilon, -1, offset)
    return found and [found[0], found[0], found[1], found[3]]


@_kernel(lambda dy, x, bias, activation, gate, up, up_bias: _dense_like(x, bias, up, up_bias))
def _gate(
    dy: Tensor, x: Tensor, bias: Tensor | None, activation: str, gate: str, up: Tensor | None,
    up_bias: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    return _present(_core.gate_backward(dy, x, bias, activation, gate, up, up_bias))


def gated_activation(gradients: Any, _: Any, *arguments: Any) -> Any:
    found = _gate((*arguments[:2], *arguments[4:]), gradients[0], *arguments)
    return found and [*found[:2], None, None, *found[2:]]


def bias_gate_gelu(gradients: Any, _: Any, x: Tensor, bias: Any) -> Any:
    return _gate((x, bias), gradients[0], x, bias, "gelu_tanh", "first", None, None)


def _groups_like(x: Tensor, channels_last: bool) -> Tensor:
    order = (0, *range(2, x.dim()), 1) if channels_last else range(x.dim())
    return torch.empty_permuted(x.shape, tuple(order), dtype=x.dtype, device=x.device)


@_kernel(lambda dy, x, *rest: [_groups_like(x, rest[-1]), *_dense_like(*rest[:3])])
def _groups(
    dy: Tensor, x: Tensor, gamma: Tensor | None, beta: Tensor | None, bias: Tensor | None,
    mean: Tensor, variance: Tensor, epsilon: float, offset: float, activation: str | None,
    channels_last: bool,
) -> list[Tensor]:  # fmt: skip
    dx = _groups_like(x, channels_last)

    def is_alike(tensor: Tensor) -> bool:
        return tensor.movedim(1, -1 if channels_last else 1).is_contiguous()

    # A dy of another layout is copied to where dx will be.
    x = x if is_alike(x) else torch.empty_like(dx).copy_(x)
    dy = dy if is_alike(dy) else dx.copy_(dy)
    flat = [each.view(*x.shape[:2], x.shape[2:].numel()) for each in (dy, x, dx)]
    arguments = *flat[:2], gamma, beta, bias, mean, variance, epsilon, offset, activation
    return [dx, *_present(_core.group_norm_backward(*arguments, flat[2])[1:])]


def group_norm(gradients: Any, statistics: Any, x: Tensor, groups: int, *rest: Any) -> Any:
    if _present(gradients[1:]) or x.numel() == 0:
        return None
    statistics = statistics or torch.ops.onepass.group_norm_with_stats(x, groups, *rest)[1:]
    channels_last = bool(x.dim() > 2 and x.stride(1) == 1 and x.shape[1] > 1)
    found = _groups(
        (x, *rest[:3]), gradients[0], x, *rest[:3], *statistics, *rest[3:], channels_last
    )
    return found and [found[0], None, *found[1:]]
