"""Quantization with one scale for each row."""

from collections.abc import Sequence
from typing import NamedTuple

from onepass import _core
from onepass._typing import Array, Out


class AddRmsNormDynamicQuantResult(NamedTuple):
    """The outputs of `add_rms_norm_dynamic_quant`. Those that are off are None."""

    y1: Array
    y2: Array
    y3: Array
    y4: Array
    x: Array
    scale1: Array
    scale2: Array


def add_rms_norm_dynamic_quant(
    x1: Array,
    x2: Array | None,
    gamma: Array,
    *,
    smooth_scale1: Array | None = None,
    smooth_scale2: Array | None = None,
    beta: Array | None = None,
    epsilon: float = 1e-6,
    gamma_offset: float = 0.0,
    output_mask: Sequence[bool] | None = None,
    dst_type: str | int = "int8",
    min_scale: float = 0.0,
    rotate: bool = False,
    out: Out | None = None,
) -> AddRmsNormDynamicQuantResult:
    """Adds, normalizes and quantizes each row, once or twice.

    With `x = x1 + x2` and `y = rms_norm(x, gamma)`, y1 and y2 are the quantized of
    `(y + beta) * smooth_scale`, y3 is y as float32 and y4 is y in x1's type. `output_mask` turns
    y1, y2, y3 and y4 on or off; without it y2 is on only when both smoothing vectors are given.
    `dst_type` and `rotate` are as in `dynamic_quant`. No scale is below `min_scale`.
    """
    results = _core.add_rms_norm_dynamic_quant(
        x1,
        x2,
        gamma,
        smooth_scale1,
        smooth_scale2,
        beta,
        epsilon,
        gamma_offset,
        output_mask,
        dst_type,
        min_scale,
        rotate,
        out,
    )
    # A third of the cost of the class's own constructor.
    return tuple.__new__(AddRmsNormDynamicQuantResult, results)


def dynamic_quant(
    x: Array,
    *,
    smooth_scale: Array | None = None,
    dst_type: str | int = "int8",
    rotate: bool = False,
    out: Out | None = None,
) -> tuple[Array, Array]:
    """Quantizes each row of `x * smooth_scale` by its largest magnitude. Returns `(y, scale)`.

    `dst_type` is "int8", "int4", "float8_e4m3fn", "float8_e5m2", "hifloat8", or its CANN code.
    `rotate` multiplies the smoothed row by a normalized Walsh-Hadamard matrix, in blocks of 128 and
    then of descending powers of two, which spreads a large value over its block.
    """
    return _core.dynamic_quant(x, smooth_scale, dst_type, rotate, out)


class AddLayerNormDynamicQuantResult(NamedTuple):
    """The outputs of `add_layer_norm_dynamic_quant`. Those that were not asked for are None."""

    y: Array
    scale: Array
    normalized: Array
    x: Array


def add_layer_norm_dynamic_quant(
    x1: Array,
    x2: Array | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    smooth_scale: Array | None = None,
    epsilon: float = 1e-5,
    return_normalized: bool = False,
    return_sum: bool = True,
    dst_type: str | int = "int8",
    rotate: bool = False,
    out: Out | None = None,
) -> AddLayerNormDynamicQuantResult:
    """`dynamic_quant` of `normalized = layer_norm(x, gamma, beta)`, where `x = x1 + x2`."""
    options = epsilon, return_normalized, return_sum, dst_type, rotate
    results = _core.add_layer_norm_dynamic_quant(x1, x2, gamma, beta, smooth_scale, *options, out)
    return tuple.__new__(AddLayerNormDynamicQuantResult, results)


def activation_dynamic_quant(
    x: Array,
    bias: Array | None = None,
    *,
    activation: str,
    gate: str | None = None,
    up: Array | None = None,
    up_bias: Array | None = None,
    smooth_scale: Array | None = None,
    dst_type: str | int = "int8",
    rotate: bool = False,
    out: Out | None = None,
) -> tuple[Array, Array]:
    """`dynamic_quant` of `activation(x + bias)` or, with `gate` or `up`, of `gated_activation`."""
    return _core.activation_dynamic_quant(
        x, bias, activation, gate, up, up_bias, smooth_scale, dst_type, rotate, out
    )


def smoothing_scale(
    width: int, input_max: Array | None = None, weight_max: Array | None = None
) -> Array:
    """Returns the `smooth_scale` that goes with `rotate`, for a layer with `width` inputs.

    It holds fixed pseudo-random signs. Given each input channel's absolute maximum over calibration
    data and over the weights that read it, they are multiplied by SmoothQuant's factors.
    """
    return _core.smoothing_scale(width, input_max, weight_max)


def dequantize(y: Array, scale: Array, *, src_type: str | int | None = None) -> Array:
    """Returns the quantized values y times their row's scale, as float32.

    A uint8 y needs `src_type`: "int4" or "hifloat8".
    """
    return _core.dequantize(y, scale, src_type)
