"""Which layers go into int8, and why the others do not."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

import onnx_ir as ir

from onepass._report import QUANTIZED_ALREADY, Entry
from onepass.onnx._int8.census import quantized_already
from onepass.onnx._model.constants import Constants
from onepass.onnx._model.reader import dtype_name
from onepass.onnx._model.storage import nodes_in
from onepass.onnx._model.view import name_of, sizes

SKIPPED = "a skip pattern matches it"
PRODUCTS = ("MatMul", "Gemm", "LSTM", "GRU")
_NO_KERNEL = "onepass has no int8 form of this operator"
_OTHER_LAYERS = dict.fromkeys(
    ("ConvTranspose", "RNN", "Einsum", "Attention", "FusedMatMul", "FusedGemm"), _NO_KERNEL
) | {
    "Gather": "it is a small table, or is not read by rows",
    "MatMul": "its weights are its first operand",
    "Gemm": "its weights are its first operand",
}


class Selection:
    def __init__(self, constants: Constants, skip: Iterable[str]) -> None:
        self.constants = constants
        self.patterns = [skip] if isinstance(skip, str) else list(skip)
        for pattern in self.patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"quantize: skip must hold strings, got {type(pattern).__name__}")
        self.left: dict[ir.Node, Entry] = {}
        self.unsuited: dict[ir.Node, str] = {}
        """The first nodes of the layers that int8 would ruin, each with the reason."""
        self._matched: set[str] = set()
        self._example = ""

    def _names(self, node: ir.Node) -> Iterator[str]:
        """Those of the node, its result, its weights, and its modules if PyTorch noted them."""
        yield name_of(node)
        weights = filter(self.constants.is_weight, node.inputs[node.op_type != "Gather" :])
        yield from (value.name for value in (*node.outputs, *weights) if value and value.name)
        for entry in self.constants.view.protos[node].metadata_props:
            if entry.key == "pkg.torch.onnx.name_scopes":
                yield from re.findall(r"'([^']*)'", str(entry.value))

    def admits(self, nodes: Iterable[ir.Node], obstacle: str = "") -> bool:
        """Whether to quantize the layer that has these nodes. If not, the reason is kept."""
        first, *_ = nodes = list(nodes)
        self._example = self._example or ("" if obstacle else name_of(first))
        names = [name for node in nodes for name in self._names(node)] if self.patterns else []
        matching = {p for p in self.patterns if any(fnmatchcase(n, p) or n == p for n in names)}
        self._matched |= matching
        if reason := obstacle or (SKIPPED if matching else self.unsuited.get(first, "")):
            if quantized_already(first) and not reason.startswith(QUANTIZED_ALREADY):
                reason = f"{QUANTIZED_ALREADY}, and {reason}"
            self.left[first] = Entry(name_of(first), first.op_type, reason)
        else:
            self.left.pop(first, None)
        return not reason

    def admits_all(self, nodes: list[ir.Node]) -> bool:
        """For the nodes that read one table."""
        is_admitted = self.admits(nodes)
        for node in nodes[1:]:
            self.admits([node], "" if is_admitted else SKIPPED)
        return is_admitted

    def note_other(self, node: ir.Node) -> None:
        """A node that has a matrix of float weights, in a way that no int8 layer takes."""
        if quantized_already(node) and any(map(self.constants.is_weight, node.inputs)):
            self.admits([node], quantized_already(node))  # Unless it is admitted later.
        elif node.op_type in _OTHER_LAYERS:
            is_first = node.op_type in ("Gather", "MatMul", "Gemm")
            for value in filter(None, node.inputs[: 1 if is_first else None]):
                if (
                    self.constants.origin(value)
                    and "float" in dtype_name(value)
                    and len(sizes(value) or ()) >= 2
                ):
                    self.admits([node], _OTHER_LAYERS[node.op_type])

    def finish(self) -> list[Entry]:
        """The layers that are left. Raises ValueError for a pattern that has matched none."""
        for pattern in self.patterns:
            if pattern not in self._matched:
                hint = f"; one is named {self._example!r}" if self._example else ""
                raise ValueError(f"quantize: the skip pattern {pattern!r} matches no layer{hint}")
        return [*self.left.values()] + [
            Entry(node.name or function.name, node.op_type, "its function could not be inlined")
            for function in self.constants.view.stored.proto.functions
            for node in nodes_in(function)
            if node.op_type in PRODUCTS
        ]
