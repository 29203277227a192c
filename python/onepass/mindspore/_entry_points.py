"""The parameters of the entry points in src/bindings/mindspore/, in their order."""

from collections.abc import Callable
from typing import Any, NamedTuple

_ACTIVATIONS = (None, "gelu_tanh", "gelu", "silu", "relu")
_CODE_FORMATS = {"int8": 2, "int4": 29, "hifloat8": 34, "float8_e5m2": 35, "float8_e4m3fn": 36}


class EntryPoint(NamedTuple):
    """`encode` turns checked options and their inferred results into the kernel's options."""

    symbol: str
    inputs: tuple[str, ...]
    options: tuple[str, ...]
    encode: Callable[..., tuple[Any, ...]]


def _layer_norm(
    results: Any, epsilon: float, axis: int, return_stats: bool, gamma_offset: float, dtype: Any
) -> tuple[Any, ...]:
    # The kernel reads dtype from its output.
    return epsilon, axis, bool(return_stats), gamma_offset


def _group_norm(
    results: Any,
    num_groups: int,
    epsilon: float,
    gamma_offset: float,
    activation: str | None,
    return_stats: bool,
) -> tuple[Any, ...]:
    return num_groups, epsilon, gamma_offset, _ACTIVATIONS.index(activation), bool(return_stats)


def _quantizer(
    results: Any,
    epsilon: float,
    gamma_offset: float,
    output_mask: Any,
    dst_type: Any,
    min_scale: float,
) -> tuple[Any, ...]:
    mask = [result is not None for result in results[:4]]
    stored = (results[0] or results[1]).dtype
    code = _CODE_FORMATS.get(dst_type, dst_type) if stored == "uint8" else _CODE_FORMATS[stored]
    return epsilon, gamma_offset, *mask, code, min_scale


ENTRY_POINTS = {
    "layer_norm": EntryPoint(
        "OnepassLayerNorm",
        ("x", "gamma", "beta"),
        ("epsilon", "axis", "return_stats", "gamma_offset", "dtype"),
        _layer_norm,
    ),
    "group_norm": EntryPoint(
        "OnepassGroupNorm",
        ("x", "gamma", "beta", "bias"),
        ("num_groups", "epsilon", "gamma_offset", "activation", "return_stats"),
        _group_norm,
    ),
    "bias_gate_gelu": EntryPoint("OnepassBiasGateGelu", ("x", "bias"), (), lambda results: ()),
    "add_rms_norm_dynamic_quant": EntryPoint(
        "OnepassAddRmsNormDynamicQuantV2",
        ("x1", "x2", "gamma", "smooth_scale1", "smooth_scale2", "beta"),
        ("epsilon", "gamma_offset", "output_mask", "dst_type", "min_scale"),
        _quantizer,
    ),
}
