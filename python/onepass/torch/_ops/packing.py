"""Packed copies of weights, kept while the weights live and made again when they change."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from onepass import _core

Packed = TypeVar("Packed")
_cache: dict[Hashable, tuple[int, Any, set[int]]] = {}
"""The weights' state, their packed copy and their addresses."""


def _addresses(weights: Iterable[Any]) -> set[int]:
    return {weight.data_ptr() for weight in weights if type(weight) in (Tensor, nn.Parameter)}


def forget(weights: Iterable[Tensor]) -> None:
    """Frees every packed copy of these weights."""
    addresses = _addresses(weights)
    for key, (_, _, held) in list(_cache.items()):
        if held & addresses:
            _cache.pop(key, None)


def packed(
    pack: Callable[..., Packed], weights: Sequence[Tensor | None], *options: Hashable
) -> Packed:
    """Returns `pack(weights, *options)`."""
    place, state = _core.stamp(*weights)
    key = place, pack, options
    entry = _cache.get(key)
    if entry is None or entry[0] != state:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            fresh = state, pack(weights, *options), _addresses(weights)
        for weight in weights if entry is None else ():
            if weight is not None:
                weakref.finalize(weight.untyped_storage(), _cache.pop, key, None)
        entry = _cache[key] = fresh
    result: Packed = entry[1]
    return result
