"""Fused neural-network operators for the CPU, on NumPy arrays and PyTorch tensors.

Results are PyTorch tensors when the first argument is one, and NumPy arrays otherwise.
"""

from onepass import _core, _redispatch
from onepass._activations import bias_gate_gelu, gated_activation
from onepass._attention import attention, real_tokens, rotary
from onepass._layers import GRU, LSTM, DynamicRnnV2Result, dynamic_rnn_v2
from onepass._layouts import from_layout, to_layout
from onepass._linear import QuantizedLinear, QuantizedLinearGroup, QuantizedMLP
from onepass._memory import release_memory
from onepass._norms import add_layer_norm, add_rms_norm, group_norm, layer_norm, rms_norm
from onepass._planning import Plan, TensorSpec, infer, plan
from onepass._quantizers import (
    AddLayerNormDynamicQuantResult,
    AddRmsNormDynamicQuantResult,
    activation_dynamic_quant,
    add_layer_norm_dynamic_quant,
    add_rms_norm_dynamic_quant,
    dequantize,
    dynamic_quant,
    smoothing_scale,
)
from onepass._threads import get_num_threads, set_num_threads

__version__: str = _core.version

_core.set_dispatcher(_redispatch.handler)

__all__ = [
    "GRU",
    "LSTM",
    "AddLayerNormDynamicQuantResult",
    "AddRmsNormDynamicQuantResult",
    "DynamicRnnV2Result",
    "Plan",
    "QuantizedLinear",
    "QuantizedLinearGroup",
    "QuantizedMLP",
    "TensorSpec",
    "activation_dynamic_quant",
    "add_layer_norm",
    "add_layer_norm_dynamic_quant",
    "add_rms_norm",
    "add_rms_norm_dynamic_quant",
    "attention",
    "bias_gate_gelu",
    "dequantize",
    "dynamic_quant",
    "dynamic_rnn_v2",
    "from_layout",
    "gated_activation",
    "get_num_threads",
    "group_norm",
    "infer",
    "layer_norm",
    "plan",
    "real_tokens",
    "release_memory",
    "rms_norm",
    "rotary",
    "set_num_threads",
    "smoothing_scale",
    "to_layout",
]
