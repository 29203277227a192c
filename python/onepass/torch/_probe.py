"""Compares a module's own code with a mixin's, on a copy with random weights and no hooks."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from onepass.torch._mixin import UnfitError, stock_type

_SCALES = (1e-4, 1.0, 300.0)
"""Small inputs show where epsilon goes, and large ones show a clamp."""


def _random_like(tensor: torch.Tensor) -> torch.Tensor:
    """In float32 on the CPU, whatever the model's own type and device."""
    return torch.randn(tensor.shape) / math.sqrt(tensor.shape[1:].numel())


def shell(module: Any, stubs: Mapping[str, Callable[[], nn.Module]] | None = None) -> Any:
    """A copy of the stock module in eval mode, which shares nothing that a call could change."""
    copy: Any = object.__new__(stock_type(module))
    for name, value in vars(module).items():
        is_hooks = "hooks" in name and isinstance(value, dict)
        vars(copy)[name] = OrderedDict() if is_hooks else value
    vars(copy).update(
        training=False,
        _compiled_call_impl=None,
        _buffers={name: b if b is None else b.clone() for name, b in module._buffers.items()},
        _parameters={
            name: None if value is None else nn.Parameter(_random_like(value), False)
            for name, value in module._parameters.items()
        },
        _modules={
            name: child
            if child is None
            else shell(stubs[name]() if stubs and name in stubs else child)
            for name, child in module._modules.items()
        },
    )
    return copy


def _results(stock: Any, fused: Any, arguments: Sequence[torch.Tensor]) -> list[tuple[Any, Any]]:
    """Pairs of results that have the same place, shape and type."""
    try:
        (expected, structure), (found, other) = (
            pytree.tree_flatten(module(*(a.clone() for a in arguments)))
            for module in (stock, fused)
        )
        pairs = list(zip(expected, found, strict=False))
        alike = structure == other and all(
            (a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs
        )
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UnfitError(f"the probe failed with {cause}") from error
    if not alike:
        raise UnfitError("its results differ from the kernel's in their form or type")
    return pairs


def compare(stock: Any, fused: Any, calls: Sequence[Sequence[Any]], *, int8: bool) -> None:
    """Raises UnfitError unless the two, which share their weights, agree."""
    is_recurrent = hasattr(type(fused), "cell")
    # Real weights in int8 differ by their rounding. Anything else nearly agrees.
    tolerance = 0.25 if int8 else 1e-4
    for scale, shapes in itertools.product((1.0,) if is_recurrent else _SCALES, calls):
        arguments = [(torch.randn(shape) + 0.5) * scale for shape in shapes]
        for a, b in _results(stock, fused, arguments):
            if not (a - b).norm() <= tolerance * a.norm():
                raise UnfitError("its results differ from the kernel's")
    if not is_recurrent:
        _results(stock.bfloat16(), fused, [argument.bfloat16() for argument in arguments])
