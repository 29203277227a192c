"""What the patterns know of each operator. A node that goes beyond it matches none of them."""

import functools

import onnx
import onnx_ir as ir

NEWEST_OPSET = 29
"""The patterns follow the operators' definitions, and their defaults, up to this one."""
CONTRIB = "com.microsoft"

_REDUCTIONS = "ReduceMean ReduceMax ReduceMin ReduceSum ReduceL1 ReduceL2 ReduceSumSquare"
_RECURRENT = "activation_alpha activation_beta activations clip direction hidden_size layout"
_CONTRIB_ATTENTION = "num_heads scale mask_filter_value unidirectional"
_STANDARD = {
    "Add Sub Mul Div Pow Neg Abs Sqrt Reciprocal Exp Log Tanh Erf Sigmoid Relu Round Softplus": "",
    "Clip Max Min Where IsNaN Identity Expand Slice MatMul MatMulInteger DynamicQuantizeLinear": "",
    "And Or Not Equal Less LessOrEqual Greater GreaterOrEqual": "",
    "Concat Flatten Gather GatherElements Softmax LogSoftmax": "axis",
    "Squeeze Unsqueeze": "axes",
    _REDUCTIONS: "axes keepdims noop_with_empty_axes",
    "ArgMax ArgMin": "axis keepdims select_last_index",
    "Attention": "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap"
    " softmax_precision left_window_size=-1 right_window_size=-1",
    "Cast CastLike": "to saturate round_mode",
    "ConstantOfShape": "value",
    "Conv": "auto_pad dilations group kernel_shape pads strides",
    "Dropout": "ratio seed",
    "GatherND": "batch_dims",
    "Gelu": "approximate",
    "Gemm": "alpha beta transA transB",
    "GRU": f"{_RECURRENT} linear_before_reset",
    "GroupNormalization": "epsilon num_groups stash_type",
    "InstanceNormalization": "epsilon",
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": "axis epsilon stash_type",
    "LeakyRelu Swish": "alpha",
    "LpNormalization": "axis p",
    "LSTM": f"{_RECURRENT} input_forget",
    "QuantizeLinear": "axis block_size output_dtype precision saturate",
    "Range": "stash_type",
    "Reshape": "allowzero",
    "RotaryEmbedding": "interleaved num_heads rotary_embedding_dim",
    "Shape": "start end",
    "Split": "axis num_outputs split",
    "Transpose": "perm",
}
_CONTRIB = {
    "Gelu FastGelu BiasGelu DynamicQuantizeMatMul MatMulIntegerToFloat": "",
    "Attention QAttention": f"{_CONTRIB_ATTENTION} qkv_hidden_sizes rotary_embedding_dim"
    " do_rotary=0 past_present_share_buffer=0",
    "DynamicQuantizeLSTM": f"{_RECURRENT} input_forget",
    "EmbedLayerNormalization": "epsilon mask_index_type",
    "FusedMatMul": "alpha transA transB transBatchA=0 transBatchB=0",
    "MultiHeadAttention": _CONTRIB_ATTENTION,
    "QuickGelu": "alpha",
    "RotaryEmbedding": "interleaved num_heads rotary_embedding_dim is_packed_batching=0 scale=1",
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": "epsilon",
}
_KNOWN = {
    (domain, op_type): dict(word.partition("=")[::2] for word in attributes.split())
    for domain, table in (("", _STANDARD), (CONTRIB, _CONTRIB))
    for op_types, attributes in table.items()
    for op_type in op_types.split()
}
"""Every operator that a pattern reads, with the attributes that the patterns honour or that change
nothing. One with a number after it may have that value alone."""


@functools.cache
def _is_newer(domain: str, op_type: str, version: int) -> bool:
    if domain or version <= NEWEST_OPSET:
        return bool(domain) and version > 1
    if version > onnx.defs.onnx_opset_version() or not onnx.defs.has(op_type, version):
        return True
    return bool(onnx.defs.get_schema(op_type, version).since_version > NEWEST_OPSET)


def unknown_part(node: ir.Node) -> str:
    """What keeps every pattern from reading a node of a type that they know, if anything does."""
    if (known := _KNOWN.get((node.domain, node.op_type))) is None:
        return ""
    if _is_newer(node.domain, node.op_type, node.version or 0):
        return f"onepass does not know its definition in opset {node.version}"
    for name, given in node.attributes.items():
        if name not in known:
            return f"onepass does not know its attribute {name}"
        if known[name] and given.value != int(known[name]):
            return f"its {name} is not {known[name]}"
    return ""
