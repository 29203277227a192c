"""ONNX's shape inference, helped over the places where exported models stop it."""

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onepass.onnx._constants import Constants, is_standard, sizes
from onepass.onnx._editor import Editor, remove_unused


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def constants_of(model: ir.Model) -> Constants:
    constants = Constants(opset_of(model))
    for node in model.graph.all_nodes():
        constants.visit(node)
    return constants


def _fold_slice_bounds(model: ir.Model, names: set[str]) -> bool:
    """Exporters compute them from shapes, which hides the result's. Returns whether any changed."""
    constants, changed = constants_of(model), False
    for graph in model.graphs():
        for node in (node for node in graph if is_standard(node, "Slice")):
            for index, value in enumerate(node.inputs[1:], 1):
                producer = value.producer() if value else None
                is_computed = producer is not None and not is_standard(producer, "Constant")
                if is_computed and (array := constants.get(value)) is not None:
                    node.replace_input_with(
                        index, Editor(graph, names, constants.opset).constant("bound", array)
                    )
                    changed = True
    return changed


def _add_ranks(model: ir.Model) -> bool:
    """Where ONNX gives up, and so on all that follows. Returns whether any was added."""
    constants, changed = constants_of(model), False
    for node in model.graph.all_nodes():
        if is_standard(node, "STFT", "Reshape") and node.outputs[0].shape is None:
            length = (sizes(node.inputs[1]) or [None])[0]  # type: ignore[arg-type]
            if node.op_type == "STFT":
                node.outputs[0].shape = ir.Shape([None, None, None, 2])
            elif isinstance(length, int):
                target = constants.with_tokens(node.inputs[1])
                known = [-1] * length if target is None else target.tolist()
                node.outputs[0].shape = ir.Shape([size if size > 0 else None for size in known])
            changed |= node.outputs[0].shape is not None
    return changed


def infer(model: ir.Model, names: set[str]) -> Constants:
    """Annotates the values, and returns the constants that their shapes then tell."""
    for _ in range(8):
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
        if not (_fold_slice_bounds(model, names) | _add_ranks(model)):
            break
    # Its second input would tie a cast to a value that it does not read.
    for node in model.graph.all_nodes():
        if is_standard(node, "CastLike") and node.outputs[0].dtype:
            node.op_type = "Cast"
            node.attributes.add(ir.AttrInt64("to", int(node.outputs[0].dtype)))
            node.resize_inputs(1)
    remove_unused(model.graph)
    return constants_of(model)
