"""Counts a model's weights, and knows the layers that another tool has quantized."""

import math

import onnx
import onnx_ir as ir

from onepass._report import QUANTIZED_ALREADY, Report
from onepass.onnx._model.storage import Stored, is_ours
from onepass.onnx._model.view import attribute

_WEIGHTS = {
    "ConvInteger": (1,),
    "DequantizeLinear": (0,),
    "DynamicQuantizeLSTM": (1, 2),
    "DynamicQuantizeMatMul": (1,),
    "GatherBlockQuantized": (0,),
    "MatMulBnb4": (1,),
    "MatMulInteger": (1,),
    "MatMulIntegerToFloat": (1,),
    "MatMulNBits": (1,),
    "QAttention": (1,),
    "QGemm": (3,),
    "QLinearConv": (3,),
    "QLinearMatMul": (3,),
    "QMoE": (2, 5, 8),
}
"""The operators with quantized weights, and which inputs those are. The rest are mostly scales."""
_PACKED = ("GatherBlockQuantized", "MatMulBnb4", "MatMulNBits", "QMoE")
"""These may hold several weights in a byte."""
_BITS = ("bits", "expert_weight_bits")
_BYTES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
_NUMBERS = {
    int(t) for t in ir.DataType if t.is_floating_point() or (t.is_integer() and t.bitwidth <= 8)
}


def quantized_already(node: ir.Node) -> str:
    """Why a node with quantized weights is left, or nothing for any other node."""
    if node.op_type not in _WEIGHTS or node.op_type == "DequantizeLinear":
        return ""
    if node.op_type in _PACKED:
        bits = next(filter(None, (attribute(node, name) for name in _BITS)), 4)
        return f"{QUANTIZED_ALREADY}, in blocks of {bits} bits; start from the float model"
    return f"{QUANTIZED_ALREADY}, in a form that onepass does not convert"


def count_weights(stored: Stored, report: Report) -> None:
    """Scales and zero points are no weights."""
    in_a_byte: dict[str, int] = {}
    scales: set[str] = set()
    readers: dict[str, str] = {}
    for node in stored.nodes():
        readers |= dict.fromkeys(node.input, node.op_type)
        if indices := _WEIGHTS.get(node.op_type):
            own = [name for index, name in enumerate(node.input) if index in indices]
            scales.update(node.input[min(indices) + 1 :])
            bits = next((a.i for a in node.attribute if a.name in _BITS and a.i), 4)
            in_a_byte |= dict.fromkeys(own, max(8 // bits, 1) if node.op_type in _PACKED else 1)
    for tensor in stored.tensors():
        is_scale = "scale" in tensor.name if is_ours(tensor) else tensor.name in scales
        if (
            tensor.dims
            and tensor.data_type in _NUMBERS
            and (tensor.name in in_a_byte or not is_scale)
        ):
            is_bytes = tensor.data_type in _BYTES
            each = in_a_byte.get(tensor.name, 1) if is_bytes else 1
            report.weights += each * math.prod(tensor.dims)
            report.int8_weights += math.prod(tensor.dims) if is_bytes and each == 1 else 0
            if ir.DataType(tensor.data_type).is_floating_point():
                report.float_weights[readers.get(tensor.name, "Constant")] += math.prod(tensor.dims)
