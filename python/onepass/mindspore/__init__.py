"""Four operators for MindSpore's CPU back end, in PyNative mode and in graphs."""

from onepass.mindspore._kernels import library_path
from onepass.mindspore._operators import (
    add_rms_norm_dynamic_quant,
    bias_gate_gelu,
    group_norm,
    layer_norm,
)

__all__ = [
    "add_rms_norm_dynamic_quant",
    "bias_gate_gelu",
    "group_norm",
    "layer_norm",
    "library_path",
]
