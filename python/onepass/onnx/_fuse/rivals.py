"""Asks ONNX Runtime which norms its own, larger fusions are built around."""

import onnx
import onnxruntime
from onnx.external_data_helper import uses_external_data

from onepass.onnx._model import storage
from onepass.onnx._model.constants import Constants
from onepass.onnx._runtime import sessions

_LARGER = ("Attention", "MultiHeadAttention", "QAttention", "EmbedLayerNormalization")


def claimed_values(constants: Constants) -> dict[str, str]:
    """Maps the values that such a node reads or writes, by name, to its type."""
    stored = constants.view.stored
    op_types = {node.op_type for node in constants.view.graph}
    if "Softmax" not in op_types or not op_types & {"LayerNormalization", "Sub"}:
        return {}
    if stored.path is None and any(map(uses_external_data, stored.tensors())):
        return {}
    with storage.temporary(stored.copy()) as path:
        options, optimized = sessions.quiet_options(), path.with_name("optimized.onnx")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized)
        for key, setting in (
            ("session.optimized_model_external_initializers_file_name", "optimized.data"),
            ("session.disable_prepacking", "1"),
        ):
            options.add_session_config_entry(key, setting)
        try:
            sessions.open_session(path, options, folds=constants.runtime_allowance >= 0)
        except sessions.RuntimeRefusal:
            return {}  # A model that ONNX Runtime cannot open has none of its fusions to lose.
        return {
            name: node.op_type
            for node in onnx.load(optimized, load_external_data=False).graph.node
            if node.domain == "com.microsoft" and node.op_type in _LARGER
            for name in (node.output if node.op_type.startswith("Embed") else node.input[:1])
        }
