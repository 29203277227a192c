"""Puts a model's layers in int8, and makes blocks of the modules around them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from onepass import _core
from onepass._report import Entry, Report
from onepass.torch._fuse import fuse
from onepass.torch._int8 import blocks, candidates, checkpoints, suitability
from onepass.torch._int8.layers import Int8, check_finite
from onepass.torch._modules import probe, scopes
from onepass.torch._modules.mixin import Fused, UnfitError, stock_type
from onepass.torch._modules.swap import set_class
from onepass.torch._ops import packing
from onepass.torch._stored import fused_class

Chosen = list[tuple[str, Any, str]]
"""Modules with their names and mixins."""


def _skipped(model: nn.Module, skip: Iterable[str]) -> dict[nn.Module, str]:
    """Each module that a pattern matches, or that lies below one, with that pattern."""
    skipped: dict[nn.Module, str] = {}
    named = [
        (f"{parent}.{name}" if parent else name, child)
        for parent, module in model.named_modules()
        for name, child in module._modules.items()
        if child is not None
    ]
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"quantize: skip must hold strings, got {type(pattern).__name__}")
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            example = f", such as {named[-1][0]!r}" if named else ""
            raise ValueError(
                f"quantize: the skip pattern {pattern!r} matches no module. It is compared with "
                f"whole names{example}."
            )
        skipped.update((below, pattern) for module in matches for below in module.modules())
    return skipped


def _choose(model: nn.Module, skipped: dict[nn.Module, str], report: Report) -> Chosen:
    chosen: Chosen = []
    for name, module in model.named_modules():
        try:
            kind = None if isinstance(module, Int8) else candidates.kind_of(module)
            if kind and module in skipped:
                raise UnfitError(f"skip has {skipped[module]!r}")
        except UnfitError as reason:
            report.left_in_float.append(Entry(name, type(module).__name__, str(reason)))
            continue
        if kind:
            for own, parameter in module.named_parameters(name, recurse=False):
                check_finite(f"quantize: {own}", parameter)
            chosen.append((name, module, kind))
    return chosen


def _weights(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if not isinstance(p, nn.UninitializedParameter)]


def _size(model: nn.Module) -> int:
    rest = sum(_beyond_parameters(m) for m in model.modules() if isinstance(m, Int8))
    return rest + sum(weight.numel() * weight.element_size() for weight in _weights(model))


def _beyond_parameters(module: Any) -> int:
    """What an int8 layer stores, less what its parameters show."""
    if not module._is_intact():
        return 0
    types = module._int8_layout().types().values()
    stored = sum(dtype.itemsize * torch.Size(shape).numel() for dtype, shape in types)
    return int(stored - sum(p.nbytes for p in module.parameters(recurse=False)))


def _convert(module: Any, kind: str, smooth_scale: Any) -> None:
    floats = {
        name: parameter.detach() for name, parameter in module.named_parameters(recurse=False)
    }
    stock = stock_type(module)
    converted = probe.bare(module, fused_class(kind, stock))
    vars(converted)["_parameters"] = dict(module._parameters)
    vars(converted).pop("quantize", None)
    # The module changes only once its int8 weights exist.
    converted._quantize(floats, smooth_scale)
    if isinstance(module, Fused):
        packing.forget(floats.values())
    for tensor in floats.values():
        if tensor.is_cpu and tensor.is_contiguous() and not tensor.untyped_storage().resizable():
            _core.page_out(tensor.data_ptr(), tensor.nbytes)
    set_class(module, type(converted), vars(converted))


def quantize(
    model: nn.Module,
    *,
    calibration: Iterable[Any] | None = None,
    skip: Iterable[str] = (),
    skip_padding: bool | None = None,
) -> Report:
    """Puts a model's linear and recurrent layers in int8, in place and for inference.

    It frees their float weights, and does all that `fuse` does. `calibration` holds sample inputs,
    each a dict of keywords or a tuple, and lowers the error further. `skip` holds glob patterns
    over the names of modules to leave in float. Padding is skipped where nothing reads it. With
    `skip_padding=True` a result has zeros at padded positions, and with False they are always
    computed.
    """
    fuse.check_model("quantize", model)
    scopes.check_option("quantize", skip_padding)
    report = Report(bytes_before=_size(model))
    with probe.probing():
        chosen = _choose(model, _skipped(model, skip), report)
    chosen, scales = suitability.screen(model, chosen, calibration, report)

    fused = fuse.fuse(model)
    with checkpoints.guarded(model, {module for _, module, _ in chosen}), torch.no_grad():
        for name, module, kind in chosen:
            _convert(module, kind, scales.get(module))
            report.quantized.append(Entry(name, type(module).__name__, str(module.does)))
    _core.trim_heap()
    report.fused, report.skipped = fused.fused, fused.skipped
    blocks.make_blocks(model, report, skip_padding)

    report.bytes_after = _size(model)
    report.weights = sum(weight.numel() for weight in _weights(model))
    layers = [m for m in model.modules() if isinstance(m, Int8) and m._is_intact()]
    shown = (p for m in layers for p in m.parameters(recurse=False))
    report.int8_weights = sum(p.numel() for p in shown if p.dim() == 2)
    if layers and not chosen:
        report.notes.append(f"{len(layers)} layers were in int8 already.")
    return report
