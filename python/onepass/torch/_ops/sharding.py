"""Lets the row operators run on each rank's own rows of a DTensor."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from onepass.torch._ops import operators

_ROW_OPERATORS = (
    "layer_norm", "layer_norm_with_stats", "rms_norm", "add_layer_norm",
    "add_layer_norm_without_sum", "add_rms_norm", "add_rms_norm_without_sum", "gated_activation",
    "bias_gate_gelu", "add_rms_norm_dynamic_quant", "dynamic_quant", "dequantize", "group_norm",
    "group_norm_with_stats", "add_layer_norm_dynamic_quant", "activation_dynamic_quant",
)  # fmt: skip


def _sharded_axes(name: str, given: dict[str, Any], rank: int) -> range:
    """The axes along which rows, or samples, are independent."""
    return range(1 if name.startswith("group_norm") else given.get("axis", -1) % rank)


def _results_on(name: str, given: dict[str, Any], count: int) -> list[bool]:
    if name == "add_layer_norm_dynamic_quant":
        return [True, True, given.get("return_normalized", False), given.get("return_sum", True)]
    if name != "add_rms_norm_dynamic_quant":
        return [True] * count
    return operators.quantizer_results_on(given.get("output_mask"), given.get("smooth_scale2"))


def _strategies(name: str, *arguments: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    from torch.distributed.tensor import Replicate, Shard

    schema = getattr(operators, name)._schema
    given = {entry.name: value for entry, value in zip(schema.arguments, arguments, strict=False)}
    rank = arguments[0].ndim

    def placement(key: str, value: Any, axis: int | None) -> Any:
        if not hasattr(value, "placements"):
            return None
        if axis is None:
            return Replicate()
        # Parameters broadcast from the last axis; scales and [N, C] start at the first.
        if name.startswith("group_norm"):
            own = axis if key == "x" or value.ndim == 2 else -1
        else:
            own = axis if key == "scale" else axis - (rank - value.ndim)
        has_axis = own >= 0 and value.shape[own] == arguments[0].shape[axis]
        return Shard(own) if has_axis else Replicate()

    on = _results_on(name, given, len(schema.returns))
    for axis in (None, *_sharded_axes(name, given, rank)):
        results = [Shard(axis) if is_on and axis is not None else Replicate() for is_on in on]
        yield results, [placement(key, value, axis) for key, value in given.items()]


def register() -> None:
    if not torch.distributed.is_available():
        return
    from torch.distributed.tensor.experimental import register_sharding

    for name in _ROW_OPERATORS:
        register_sharding(getattr(operators, name))(partial(_strategies, name))
