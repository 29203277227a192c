"""Runs the nodes of a region on random numbers, and compares the result with our attention."""

import math
import warnings
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onepass._attention import attention
from onepass.onnx._attention.regions import Obstacle, Region
from onepass.onnx._model.constants import Constants, anonymous, count_of, signature
from onepass.onnx._model.view import attribute, is_standard, name_of, sizes

_FOR_MASKS_AND_SHAPES = (
    "Abs", "Add", "And", "Cast", "CastLike", "Concat", "Constant", "ConstantOfShape", "Div",
    "Equal", "Expand", "Flatten", "Gather", "GatherND", "Greater", "GreaterOrEqual", "Identity",
    "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Range",
    "Reciprocal", "Reshape", "Shape", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Transpose",
    "Unsqueeze", "Where",
)  # fmt: skip
_MOST_NODES = 500
_MOST_ELEMENTS = 1 << 26
_WIDEST_WINDOW = 512
_NOT_PLAIN = "it computes more than attention with a padding mask"


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


class Prober:
    """All its probes together have an allowance that grows with the model's weights."""

    def __init__(self, constants: Constants) -> None:
        self.constants, self.view = constants, constants.view
        self._allowance = 2 * _MOST_ELEMENTS + 8 * self.view.stored.weight_bytes()
        self._evaluators: dict[object, ReferenceEvaluator] = {}
        self._places = {node: place for place, node in enumerate(self.view.graph)}

    def options(self, region: Region) -> dict[str, Any]:
        """The attributes of the node that computes the same. Raises Obstacle if there is none."""
        nodes, stored = self._needed(region)
        batch, length, _ = sizes(region.inputs[0]) or ()
        # A mask may hide keys beyond some distance, which one of its constants would then be.
        reach = 0 if isinstance(length, int) else self._reach(region)
        probes = dict.fromkeys(
            (batch if isinstance(batch, int) else b, length if isinstance(length, int) else s)
            for b, s in ((3, 7), (2, 2 * reach + 11))
        )
        found: list[dict[str, Any]] = [self._probe(region, nodes, stored, *each) for each in probes]
        if found[0] != found[-1]:
            raise Obstacle(_NOT_PLAIN)
        return found[0]

    def _needed(self, region: Region, ends: Any = None) -> tuple[list[ir.Node], dict[Any, Any]]:
        """The nodes to run for the result or for `ends`, in order; and the constants they read."""
        nodes: set[ir.Node] = set()
        stored: dict[ir.Value, Any] = {}
        pending: list[Any] = list([region.result] if ends is None else ends)
        while pending:
            value = pending.pop()
            node = None if value is None else value.producer()
            if value in (None, *region.inputs, region.mask, region.bias) or node in nodes:
                continue
            if (count := count_of(value)) is not None and count <= _MOST_ELEMENTS:
                array = self.constants.get(value)
                if array is not None:
                    stored[value] = array
                    continue
            is_known = value in region.between or is_standard(node, *_FOR_MASKS_AND_SHAPES)
            if node is None or not is_known or len(nodes) > _MOST_NODES:
                source = value.name if node is None else f"the {node.op_type} {name_of(node)}"
                raise Obstacle(f"it depends on {source}")
            nodes.add(node)
            if not self._is_told(node, region):
                pending += node.inputs[: 1 if node.op_type == "CastLike" else None]
        return sorted(nodes, key=self._places.__getitem__), stored

    @staticmethod
    def _is_told(node: Any, region: Region) -> bool:
        """Whether it is the shape of an input or of hidden states, which the probe makes up."""
        x = node.inputs[0] if node.op_type == "Shape" else None
        if x is None or x in region.between or sizes(x) is None:
            return False
        return bool(x.is_graph_input() or (_is_float(x) and len(sizes(x) or ()) == 3))

    def _reach(self, region: Region) -> int:
        """The largest number that enters the scores by way of a mask."""
        nodes = filter(None, (value.producer() for value in region.between))
        operands = {v for node in nodes if node.op_type != "Reshape" for v in node.inputs if v}
        masks = [v for v in operands - region.between if count_of(v) != 1]
        reach = 0
        for array in self._needed(region, masks)[1].values():
            if array.size > 8:
                raise Obstacle("its mask is made from a stored table")
            sizes_in = np.abs(array.astype(np.float64))
            # Beyond this are the ends of slices, and the scores of hidden keys.
            reach = max(reach, int(sizes_in[sizes_in < 9984].max(initial=0)))
        if reach > _WIDEST_WINDOW:
            raise Obstacle("its mask may be a sliding window")
        return reach

    def _probe(self, region: Region, nodes: Any, stored: Any, batch: int, length: int) -> Any:
        random, dtype = np.random.default_rng(0), region.inputs[0].dtype
        widths: Any = [(sizes(value) or ())[2] for value in region.inputs]
        if dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or 0 in (batch, length):
            raise Obstacle("it is not in float32 or float16, or it is empty")
        self._charge(batch * length * sum(widths))

        def draw(*shape: int) -> Any:
            return (0.7 * random.standard_normal(shape, np.float32)).astype(dtype.numpy())

        rows = [draw(batch, length, width) for width in widths]
        arrays: dict[Any, Any] = {**stored, **dict(zip(region.inputs, rows, strict=True))}
        is_real = np.ones((batch, length), bool)
        if region.mask is not None:
            is_real = random.random((batch, length)) < 0.6
            is_real[0, 0], is_real[:, length // 2] = False, True
            arrays[region.mask] = is_real.astype(region.mask.dtype.numpy())  # type: ignore[union-attr]
        for node in nodes:
            if region.bias in node.inputs and region.bias not in arrays:
                arrays[region.bias] = draw(
                    *next(arrays[v] for v in node.inputs if v in arrays).shape
                )
            if self._is_told(node, region):
                given = enumerate(sizes(node.inputs[0]) or ())
                shape = [
                    s if isinstance(s, int) else (batch, length, 13)[min(i, 2)] for i, s in given
                ]
                results = [
                    np.array(shape, np.int64)[attribute(node, "start") : attribute(node, "end")]
                ]
            else:
                results = self._run(node, arrays)
            arrays.update(zip(node.outputs, results, strict=False))
        first = arrays[region.core.inputs[0]]
        heads = first.size // (batch * length * length)
        if region.core.op_type == "Attention":
            heads = attribute(region.core, "q_num_heads") or first.shape[1]
        expected, bias = arrays[region.result], arrays.get(region.bias)
        is_alike = expected.shape == (batch, length, widths[0]) and expected.dtype == rows[0].dtype
        is_alike &= bias is None or bias.shape == (batch, heads, length, length)
        if not (is_alike and heads and len(set(widths)) == 1 and widths[0] % heads == 0):
            raise Obstacle(_NOT_PLAIN)
        places = None if bias is None else is_real.nonzero()[1]
        q, k, v = (each[is_real] for each in rows)
        exact = expected[is_real].astype(np.float64)
        tolerance = (1e-4 if dtype == ir.DataType.FLOAT else 4e-3) * np.linalg.norm(exact)
        for scale in ((widths[0] // heads) ** -0.5, 1.0):
            y = attention(q, k, v, is_real.sum(1), bias, places, num_heads=heads, scale=scale)
            if np.linalg.norm(y - exact) <= tolerance:
                return {"num_heads": int(heads), "scale": scale}
        raise Obstacle(_NOT_PLAIN)

    def _charge(self, elements: float) -> None:
        self._allowance -= int(min(elements, _MOST_ELEMENTS))
        if elements > _MOST_ELEMENTS or self._allowance < 0:
            raise Obstacle("it is too large to check")

    def _run(self, node: Any, arrays: dict[Any, Any]) -> list[Any]:
        """ONNX's own rule tells the size of a result before it is made."""
        if node.op_type == "CastLike":
            return [arrays[node.inputs[0]].astype(node.inputs[1].dtype.numpy())]
        if node.op_type == "Unsqueeze" and "axes" in node.attributes:
            # ONNX's evaluator misplaces several axes at once.
            return [np.expand_dims(arrays[node.inputs[0]], tuple(attribute(node, "axes")))]
        given = {f"{index}": arrays[value] for index, value in enumerate(node.inputs) if value}
        proto, opset = anonymous(self.view, node), self.view.opset
        try:
            self._charge(_elements_made(proto, opset, given))
            if (key := signature(self.view, node)) not in self._evaluators:
                self._evaluators[key] = ReferenceEvaluator(proto, opsets={"": opset})
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                return [np.asarray(result) for result in self._evaluators[key].run(None, given)]
        except (Obstacle, MemoryError):
            raise
        except Exception as error:
            raise Obstacle(f"the {node.op_type} {name_of(node)} fails on a probe") from error


def _elements_made(proto: onnx.NodeProto, opset: int, given: dict[str, Any]) -> float:
    if proto.op_type in ("Reshape", "Slice", "Squeeze", "Unsqueeze"):
        return 0  # These make views.
    helper = onnx.helper
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in given.items()
    }
    data = {n: onnx.numpy_helper.from_array(a, n) for n, a in given.items() if a.size <= 8}
    schema = onnx.defs.get_schema(proto.op_type, opset)
    found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    shapes = [kind.tensor_type.shape.dim for kind in found.values()]
    if not shapes or not all(size.HasField("dim_value") for shape in shapes for size in shape):
        return math.inf
    # ONNX's Attention makes its scores too.
    scores = given["0"].size * max(given["1"].shape) // 8 if proto.op_type == "Attention" else 0
    return float(scores + sum(math.prod(size.dim_value for size in shape) for shape in shapes))
