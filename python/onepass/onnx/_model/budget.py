"""The limits that keep a small file from costing much. docs/onnx.md states them."""

import math
from typing import Any

from onepass.onnx._model.storage import Stored, bytes_of, graphs_in, nodes_in

MOST_AXES = 64
_MOST_CALLED_NODES = 100_000
_DEEPEST_CALL = 32
_FREE_BYTES = 2**26


def computed_bytes(stored: Stored) -> int:
    """How much may be computed from constants, in the whole model."""
    return _FREE_BYTES + 4 * stored.weight_bytes()


def exceeded(stored: Stored, what: str) -> ValueError:
    return ValueError(f"{stored.label} is beyond the limits of onepass: {what}")


def check(stored: Stored) -> None:
    """Refuses what would swell when it is loaded: nested functions, and sparse tensors."""
    functions = {(f.domain, f.name, f.overload): f for f in stored.proto.functions}
    counts: dict[object, tuple[int, int]] = {}

    def called(owner: Any, depth: int) -> tuple[int, int]:
        """How many nodes its calls stand for, and how deeply they nest."""
        total = height = 0
        for node in nodes_in(owner):
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in counts and depth < _DEEPEST_CALL:
                    inner, below = called(functions[key], depth + 1)
                    counts[key] = inner + sum(1 for _ in nodes_in(functions[key])), below + 1
                count, below = counts.get(key, (0, 1))
                total, height = total + count, max(height, below)
                if depth + height > _DEEPEST_CALL:
                    raise exceeded(stored, f"its functions nest more than {_DEEPEST_CALL} deep")
        return total, height

    if functions and called(stored.proto.graph, 0)[0] > _MOST_CALLED_NODES:
        raise exceeded(stored, f"its functions expand to over {_MOST_CALLED_NODES:,} nodes")
    sparse = [tensor for graph in graphs_in(stored.proto) for tensor in graph.sparse_initializer]
    for node in stored.nodes():
        sparse += [a.sparse_tensor for a in node.attribute if a.HasField("sparse_tensor")]
    dense = sum(bytes_of(t.values.data_type, abs(math.prod(t.dims))) for t in sparse)
    if sparse and dense > 4 * computed_bytes(stored):
        raise exceeded(stored, f"its sparse tensors stand for {dense:,} bytes")
