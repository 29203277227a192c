"""Lets the row operators run on each rank's own rows of a DTensor."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from onepass.torch._ops.operators import REGISTERED, VARIANTS, Variant


def _strategies(variant: Variant, *arguments: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    from torch.distributed.tensor import Replicate, Shard

    pairs = list(zip(variant.parameters, arguments, strict=False))
    given = {each.name: each.default for each in variant.parameters} | variant.flag
    given |= {each.name: value for each, value in pairs}
    rank = arguments[0].ndim

    def placement(role: str, value: Any, axis: int | None) -> Any:
        if not hasattr(value, "placements"):
            return None
        if axis is None:
            return Replicate()
        # Parameters broadcast from the last axis; scales and [N, C] start at the first.
        starts = {"per_channel": axis if value.ndim == 2 else -1, "per_row": axis}
        own = starts.get(role, axis - (rank - value.ndim))
        has_axis = own >= 0 and value.shape[own] == arguments[0].shape[axis]
        return Shard(own) if has_axis else Replicate()

    on = [output.is_on(given) for output in variant.outputs]
    row_start = given.get("axis", -max(getattr(given.get("gamma"), "ndim", 1), 1))
    count = 1 if variant.operator.independent == "samples" else row_start % rank
    for axis in (None, *range(count)):
        results = [Shard(axis) if is_on and axis is not None else Replicate() for is_on in on]
        yield results, [placement(each.role, value, axis) for each, value in pairs]


def register() -> None:
    if not torch.distributed.is_available():
        return
    from torch.distributed.tensor.experimental import register_sharding

    for name, variant in VARIANTS.items():
        if variant.operator.independent != "nothing":
            register_sharding(REGISTERED[name])(partial(_strategies, variant))
