"""Finds the linear layers of a graph, however it spells them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onepass._patterns import FLOATS, Term
from onepass._report import QUANTIZED_ALREADY
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.inferred import sliced_axes
from onepass.onnx._model.reader import Description, Reader, dtype_name
from onepass.onnx._model.view import attribute, input_of, is_contrib, is_standard, sizes


@dataclass(frozen=True, eq=False)
class Linear:
    """`result_factor * (x @ (factor * weight)) + bias_factor * bias`, all but x being constant."""

    nodes: tuple[ir.Node, ...]
    """The product comes first."""
    weight: ir.Value
    bias: ir.Value | None = None
    is_transposed: bool = False
    factor: float = 1.0
    bias_factor: float = 1.0
    scale: ir.Value | None = None
    """With `zero`, for a weight that is stored as integers."""
    zero: ir.Value | None = None
    result_factor: float = 1.0
    columns: tuple[int, ...] | None = None
    """Those of the result that it is, where Q, K and V have one weight."""

    @property
    def shape(self) -> Any:
        """`[N, K]`"""
        whole = (sizes(self.weight) or ())[:: 1 if self.is_transposed else -1]
        return (len(self.columns), whole[1]) if self.columns else whole

    def key(self, constants: Constants) -> object:
        """Equal for layers that share their weight."""
        origins = map(constants.origin, (self.weight, self.scale, self.zero))
        return self.is_transposed, self.factor, self.columns, *origins

    def matrix(self, constants: Constants) -> Any:
        """The float weight, as `[N, K]`."""
        weight = constants.get(self.weight)
        if self.scale is not None:
            zero = 0 if self.zero is None else constants.get(self.zero).ravel()
            weight = (weight.astype(np.float32) - zero) * constants.get(self.scale).ravel()
        if self.factor != 1:
            weight = np.float32(self.factor) * weight
        weight = weight if self.is_transposed else weight.T
        return weight[[*self.columns]] if self.columns else weight

    def offsets(self, constants: Constants) -> Any:
        """The bias as float32 `[N]`, or None."""
        if self.bias is None:
            return None
        bias = constants.get(self.bias).astype(np.float32).ravel() * np.float32(self.bias_factor)
        bias = bias[[*self.columns]] if self.columns and bias.size > 1 else bias
        return np.broadcast_to(bias, self.shape[:1])


def _is_row(value: ir.Value, width: int) -> bool:
    """Whether it has one number for each of the outputs, or one for all."""
    shape = sizes(value)
    return shape is not None and shape[-1:] in ((), (1,), (width,)) and {*shape[:-1]} <= {1}


def _obstacle(layer: Linear, x: ir.Value, constants: Constants) -> str:
    if is_standard(layer.weight.producer(), "DequantizeLinear"):
        return f"{QUANTIZED_ALREADY}, through DequantizeLinear; start from the float model"
    if not constants.has(layer.weight):
        return constants.why_unknown(layer.weight)
    if len(layer.shape) != 2 or 0 in layer.shape:
        return "its weights are not one matrix"
    if (dtype := dtype_name(layer.scale or layer.weight)) not in FLOATS:
        return f"it works in {dtype}"
    if attribute(layer.nodes[0], "transA"):
        return "it transposes its input"
    if len(sizes(x) or ()) > 8:
        return "it has more than 8 axes"
    for name, value in (("bias", layer.bias), ("scale", layer.scale), ("zero point", layer.zero)):
        if value is not None and not (constants.has(value) and _is_row(value, layer.shape[0])):
            return f"its {name} is not one constant row"
    return ""


def _quantized_from(quantized: Any, scale: Any, zero: Any) -> Any:
    """The floats that one DynamicQuantizeLinear turned into these three, or None."""
    node = quantized and quantized.producer()
    is_whole = is_standard(node, "DynamicQuantizeLinear") and [*node.outputs] == [
        quantized,
        scale,
        zero,
    ]
    return node.inputs[0] if is_whole else None


def _inputs_of(value: Any, op_type: str) -> Any:
    node = value and value.producer()
    return node.inputs if is_standard(node, op_type) else ()


class LayerReader(Reader):
    """Also gives terms whose op is "linear", of the rows `args[0]`, with the attribute `layer`.

    `admit` is told of each layer and of what stands in its way, and says whether to take it.
    """

    def __init__(
        self, graph: ir.Graph, constants: Constants, admit: Callable[[Linear, str], bool]
    ) -> None:
        super().__init__(graph, constants)
        self.admit = admit

    def describe(self, node: ir.Node, index: int) -> Description | None:
        if (found := self.product(node)) is not None:
            x, layer = found
            if self.admit(layer, _obstacle(layer, x, self.constants)):
                return "linear", [self.term(x)], {"layer": layer}
        extend = {
            "Add": self.biased,
            "Mul": self.scaled,
            "Div": self.scaled,
            "Reshape": self.reshaped,
            "Slice": self.part,
            "Gather": self.part,
        }
        extended = extend[node.op_type](node) if is_standard(node, *extend) else None
        return extended or super().describe(node, index)

    def product(self, node: Any) -> tuple[ir.Value, Linear] | None:
        """The rows and the layer, if the node multiplies by weights."""
        inputs: Any = [input_of(node, index) for index in range(7)]
        x, layer = inputs[0], None
        if is_standard(node, "MatMul", "Gemm") and node in self.constants.view.checked:
            alpha, beta = (attribute(node, name, 1.0) for name in ("alpha", "beta"))
            layer = Linear((node,), inputs[1], inputs[2], attribute(node, "transB", 0), alpha, beta)
            if alpha > 0:  # So that it can share its int8 weights.
                layer = replace(layer, factor=1.0, result_factor=alpha)
        elif is_standard(node, "Mul"):
            return self.integer_product(node)
        elif is_contrib(node, "DynamicQuantizeMatMul") and all(inputs[:3]):
            layer = Linear((node,), inputs[1], inputs[4], scale=inputs[2], zero=inputs[3])
        elif is_contrib(node, "MatMulIntegerToFloat") and all(inputs[:4]):
            x = _quantized_from(*inputs[0:5:2])
            layer = Linear((node,), inputs[1], inputs[6], scale=inputs[3], zero=inputs[5])
        return (x, layer) if x and layer and self.has_weights(x, layer) else None

    def has_weights(self, x: ir.Value, layer: Linear) -> bool:
        return self.constants.is_weight(layer.weight) and not self.constants.origin(x)

    def integer_product(self, node: ir.Node) -> tuple[ir.Value, Linear] | None:
        """As ONNX Runtime's quantize_dynamic writes it: `Cast(MatMulInteger) * (scale * scale)`."""
        for floats, scales in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
            sums = next(iter(_inputs_of(floats, "Cast")), None)
            if not _inputs_of(sums, "MatMulInteger") or len(pair := _inputs_of(scales, "Mul")) != 2:
                continue
            product: Any = sums and sums.producer()
            quantized, weight, x_zero, zero = (input_of(product, index) for index in range(4))
            for x_scale, scale in (pair, pair[::-1]):
                layer = Linear((product, node), weight, scale=scale, zero=zero)  # type: ignore[arg-type]
                if (x := _quantized_from(quantized, x_scale, x_zero)) and self.has_weights(
                    x, layer
                ):
                    return x, layer
        return None

    def private_layer(self, value: Any) -> Term | None:
        """The term of a layer's result that one node alone reads."""
        term = self.by_value.get(value)
        is_layer = term is not None and term.op == "linear" and not term.is_output
        return term if is_layer and len(value.uses()) == 1 else None

    def biased(self, node: Any) -> Description | None:
        for result, bias in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
            if (term := self.private_layer(result)) and self.constants.has(bias):
                layer: Linear = term.attrs["layer"]
                keeps_rank = len(sizes(bias) or ()) <= len(term.shape or (1,))
                if (
                    not (layer.bias or layer.columns)
                    and keeps_rank
                    and _is_row(bias, layer.shape[0])
                ):
                    layer = replace(layer, nodes=(*layer.nodes, node), bias=bias, bias_factor=1.0)
                    return "linear", term.args, {"layer": layer}
        return None

    def scaled(self, node: Any) -> Description | None:
        """By one number, which ONNX Runtime would have folded into a float product."""
        orders = (node.inputs, node.inputs[::-1]) if node.op_type == "Mul" else (node.inputs,)
        for result, other in orders if len(node.inputs) == 2 else ():
            if (term := self.private_layer(result)) and (number := self.constants.number(other)):
                layer, factor = term.attrs["layer"], number if node.op_type == "Mul" else 1 / number
                if 1e-6 < factor < 1e6:
                    factors = layer.result_factor * factor, layer.bias_factor * factor
                    layer = replace(layer, result_factor=factors[0], bias_factor=factors[1])
                    return (
                        "linear",
                        term.args,
                        {"layer": replace(layer, nodes=(*layer.nodes, node))},
                    )
        return None

    def columns(self, node: ir.Node, term: Term) -> tuple[int, ...]:
        """Those of a layer's result that a node takes, if that is all it does."""
        width, last = term.attrs["layer"].shape[0], len(term.shape or ()) - 1
        if node.inputs[0] is term.source and is_standard(node, "Slice"):
            parts = sliced_axes(node, self.constants) or {}
            return (
                tuple(range(width)[part]) if len(parts) == 1 and (part := parts.get(last)) else ()
            )
        if is_standard(node, "Gather") and self.is_last([attribute(node, "axis", 0)], term.source):
            found = self.constants.get(node.inputs[1])
            if found is not None and found.ndim == 1 and ((found >= 0) & (found < width)).all():
                return tuple(found.tolist())
        return ()

    def part(self, node: Any) -> Description | None:
        """One of three or four parts, each read on its own. Two halves may be a gate."""
        term = self.by_value.get(node.inputs[0])
        if term is None or term.op != "linear" or term.is_output or term.attrs["layer"].columns:
            return None
        if len(node.inputs[0].uses()) not in (3, 4):
            return None
        layer, parts = term.attrs["layer"], [self.columns(u, term) for u in term.source.consumers()]
        if not all(parts) or sum(map(len, parts)) > layer.shape[0]:
            return None
        return "linear", term.args, {"layer": replace(layer, columns=self.columns(node, term))}

    def reshaped(self, node: Any) -> Description | None:
        """A product between a Reshape to a matrix and one back, as Gemm needs."""
        if not (term := self.private_layer(input_of(node, 0))):
            return None
        layer, flat = term.attrs["layer"], term.args[0].source.producer()
        if not is_standard(flat, "Reshape", "Flatten") or flat.graph is not self.graph:
            return None
        before, after = sizes(flat.inputs[0]), sizes(node.outputs[0])
        if not (before and after and len(before) == len(after) <= 8):
            return None
        # The number of rows stays, so if all the other sizes are equal, the last one is too.
        differing = sum(a != b for a, b in zip(before[:-1], after[:-1], strict=True))
        if differing > 1 or (after[-1], before[-1]) != layer.shape:
            return None
        layer = replace(layer, nodes=(*layer.nodes, node))
        return "linear", [self.term(flat.inputs[0])], {"layer": layer}
