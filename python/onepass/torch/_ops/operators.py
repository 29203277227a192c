"""The registered operators without weights. A schema has fixed results, hence the variants."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass import _core
from onepass.torch._ops import formulas
from onepass.torch._ops.library import Function, inferred, operator

Three = tuple[Tensor, Tensor, Tensor]
_fixed_width = partial(inferred, fixed=[-1])
_fixed_shape = partial(inferred, fixed=range(-8, 0))


@operator(formulas.layer_norm)
def layer_norm(
    x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-5,
    axis: int = -1, gamma_offset: float = 0.0, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    return _core.layer_norm(x, gamma, beta, epsilon, axis, False, gamma_offset, dtype, None)


@operator(formulas.layer_norm)
def layer_norm_with_stats(
    x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-5,
    axis: int = -1, gamma_offset: float = 0.0, dtype: torch.dtype | None = None,
) -> Three:  # fmt: skip
    return _core.layer_norm(x, gamma, beta, epsilon, axis, True, gamma_offset, dtype, None)


@operator(formulas.rms_norm)
def rms_norm(
    x: Tensor, gamma: Tensor | None = None, epsilon: float = 1e-6, axis: int = -1,
    gamma_offset: float = 0.0, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    return _core.rms_norm(x, gamma, epsilon, axis, gamma_offset, dtype, None)


@operator(formulas.add_layer_norm)
def add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None,
    bias: Tensor | None = None, epsilon: float = 1e-5, gamma_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return _core.add_layer_norm(x1, x2, gamma, beta, bias, epsilon, True, gamma_offset, dtype, None)


@operator(formulas.add_layer_norm)
def add_layer_norm_without_sum(
    x1: Tensor, x2: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None,
    bias: Tensor | None = None, epsilon: float = 1e-5, gamma_offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    arrays = x1, x2, gamma, beta, bias
    return _core.add_layer_norm(*arrays, epsilon, False, gamma_offset, dtype, None)


@operator(formulas.add_rms_norm)
def add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor | None = None, bias: Tensor | None = None,
    epsilon: float = 1e-6, gamma_offset: float = 0.0, dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return _core.add_rms_norm(x1, x2, gamma, bias, epsilon, True, gamma_offset, dtype, None)


@operator(formulas.add_rms_norm)
def add_rms_norm_without_sum(
    x1: Tensor, x2: Tensor, gamma: Tensor | None = None, bias: Tensor | None = None,
    epsilon: float = 1e-6, gamma_offset: float = 0.0, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    return _core.add_rms_norm(x1, x2, gamma, bias, epsilon, False, gamma_offset, dtype, None)


def _keeping_layout(kernel: Function) -> Function:
    """group_norm's fake implementation: a channels-last x gives a channels-last y."""

    def fake(x: Tensor, *rest: Any) -> Any:
        results = inferred(kernel)(x, *rest)
        if x.dim() < 3 or x.stride(1) != 1 or x.shape[1] <= 1 or x.shape[2:].numel() <= 1:
            return results
        y = torch.empty_permuted(
            x.shape, (0, *range(2, x.dim()), 1), dtype=x.dtype, device=x.device
        )
        return (y, *results[1:]) if isinstance(results, tuple) else y

    return fake


@operator(formulas.group_norm, fake=_keeping_layout)
def group_norm(
    x: Tensor, num_groups: int, gamma: Tensor | None = None, beta: Tensor | None = None,
    bias: Tensor | None = None, epsilon: float = 1e-5, gamma_offset: float = 0.0,
    activation: str | None = None,
) -> Tensor:  # fmt: skip
    options = epsilon, gamma_offset, activation
    return _core.group_norm(x, num_groups, gamma, beta, bias, *options, False, None)


@operator(formulas.group_norm, fake=_keeping_layout)
def group_norm_with_stats(
    x: Tensor, num_groups: int, gamma: Tensor | None = None, beta: Tensor | None = None,
    bias: Tensor | None = None, epsilon: float = 1e-5, gamma_offset: float = 0.0,
    activation: str | None = None,
) -> Three:  # fmt: skip
    options = epsilon, gamma_offset, activation
    return _core.group_norm(x, num_groups, gamma, beta, bias, *options, True, None)


@operator(formulas.gated_activation, fake=_fixed_width)
def gated_activation(
    x: Tensor, bias: Tensor | None, activation: str, gate: str = "first",
    up: Tensor | None = None, up_bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _core.gated_activation(x, bias, activation, gate, up, up_bias, None)


@operator(formulas.bias_gate_gelu, fake=_fixed_width)
def bias_gate_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return _core.bias_gate_gelu(x, bias, None)


@operator(fake=_fixed_width)
def add_rms_norm_dynamic_quant(
    x1: Tensor, x2: Tensor | None, gamma: Tensor, smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-6,
    gamma_offset: float = 0.0, output_mask: Sequence[bool] | None = None, dst_type: str = "int8",
    min_scale: float = 0.0, rotate: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    arrays = x1, x2, gamma, smooth_scale1, smooth_scale2, beta
    options = epsilon, gamma_offset, output_mask, dst_type, min_scale, rotate
    return _core.add_rms_norm_dynamic_quant(*arrays, *options, None)


@operator(fake=_fixed_width)
def dynamic_quant(
    x: Tensor, smooth_scale: Tensor | None = None, dst_type: str = "int8", rotate: bool = False
) -> tuple[Tensor, Tensor]:
    return _core.dynamic_quant(x, smooth_scale, dst_type, rotate, None)


@operator(fake=_fixed_width)
def add_layer_norm_dynamic_quant(
    x1: Tensor, x2: Tensor | None = None, gamma: Tensor | None = None, beta: Tensor | None = None,
    smooth_scale: Tensor | None = None, epsilon: float = 1e-5, return_normalized: bool = False,
    return_sum: bool = True, dst_type: str = "int8", rotate: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    options = epsilon, return_normalized, return_sum, dst_type, rotate
    return _core.add_layer_norm_dynamic_quant(x1, x2, gamma, beta, smooth_scale, *options, None)


@operator(fake=_fixed_width)
def activation_dynamic_quant(
    x: Tensor, bias: Tensor | None, activation: str, gate: str | None = None,
    up: Tensor | None = None, up_bias: Tensor | None = None, smooth_scale: Tensor | None = None,
    dst_type: str = "int8", rotate: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    gating = activation, gate, up, up_bias
    return _core.activation_dynamic_quant(x, bias, *gating, smooth_scale, dst_type, rotate, None)


@operator(fake=_fixed_width)
def dequantize(y: Tensor, scale: Tensor, src_type: str | None = None) -> Tensor:
    return _core.dequantize(y, scale, src_type)


@operator(fake=_fixed_shape)
def to_layout(x: Tensor, layout: str) -> Tensor:
    return _core.to_layout(x, layout)


@operator(fake=_fixed_shape)
def from_layout(x: Tensor, layout: str, shape: Sequence[int]) -> Tensor:
    return _core.from_layout(x, layout, shape)


def quantizer_results_on(mask: list[bool] | None, smooth_scale2: object) -> list[bool]:
    """Which results of add_rms_norm_dynamic_quant are on, for tracers that cannot ask the core."""
    on = mask or [True, smooth_scale2 is not None, True, True]
    return [*on, True, on[0], on[1]]
