"""Asks ONNX Runtime which norms its own, larger fusions are built around."""

import contextlib
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime

from onepass.onnx._storage import save

_LARGER = ("Attention", "MultiHeadAttention", "QAttention", "EmbedLayerNormalization")


def claimed_values(model: ir.Model) -> dict[str, str]:
    """Maps the values that such a node reads or writes, by name, to its type."""
    op_types = {node.op_type for node in model.graph.all_nodes()}
    if "Softmax" not in op_types or not op_types & {"LayerNormalization", "Sub"}:
        return {}
    # A model that ONNX Runtime cannot open has none of its fusions to lose.
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Exception):
        given, optimized = Path(folder, "given.onnx"), Path(folder, "optimized.onnx")
        save(model, given)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized)
        options.log_severity_level = 4
        for key, setting in (
            ("session.optimized_model_external_initializers_file_name", "optimized.data"),
            ("session.disable_prepacking", "1"),
        ):
            options.add_session_config_entry(key, setting)
        onnxruntime.InferenceSession(given, options, ["CPUExecutionProvider"])
        return {
            name: node.op_type
            for node in onnx.load(optimized, load_external_data=False).graph.node
            if node.domain == "com.microsoft" and node.op_type in _LARGER
            for name in (node.output if node.op_type.startswith("Embed") else node.input[:1])
        }
    return {}
