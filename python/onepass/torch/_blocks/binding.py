"""Gives a compiled trace the weights of one module."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from onepass import _core, _steps
from onepass._attention import real_tokens
from onepass._linear import QuantizedLinear
from onepass._patterns.terms import Mismatch
from onepass._steps import Step
from onepass.torch._blocks import cached_calls, interpreter
from onepass.torch._blocks.compiler import Compiled
from onepass.torch._blocks.interpreter import FloatLinear
from onepass.torch._blocks.key_profiles import key_profile
from onepass.torch._blocks.segments import Segment
from onepass.torch._padding import OPTION, Lazy, Packing, computed, map_rows, run_layer
from onepass.torch._tracing.terms import Layer

if TYPE_CHECKING:
    from onepass.torch._cache.layers import KeyProfile

_LOG = logging.getLogger("onepass.torch")
Run = Callable[..., tuple[Tensor, ...]]


def padded(
    layer: nn.Module,
    run: Run,
    program: object,
    x: Tensor,
    mask: Tensor | None,
    weights: list[Tensor],
    operands: list[Tensor],
) -> Tensor:
    """Runs a whole layer, on its real tokens alone if nothing has asked for the others."""
    if mask is None or OPTION not in layer.__dict__:
        return run(program, (computed(x),), weights + operands, None, None)[0]

    def on_rows(rows: Tensor, packing: Packing, given: Sequence[Tensor | None]) -> Tensor:
        return run(program, (rows,), [*weights, *given], packing.lengths, packing.positions)[0]

    def on_all(whole: Tensor, given: Sequence[Tensor | None]) -> Tensor:
        return run(program, (whole,), [*weights, *given], None, None)[0]

    return run_layer(layer, x, mask, operands, real_tokens, on_rows, on_all)


def by_rows(run: Run, program: object, x: Tensor, weights: list[Tensor]) -> Tensor:
    """Runs a program that treats each row alone, and so keeps a lazy tensor lazy."""

    def on_rows(rows: Tensor) -> Tensor:
        (y,) = run(program, (rows.reshape(1, -1, rows.shape[-1]),), weights, None, None)
        return torch.ops.aten._unsafe_view.default(y, (*rows.shape[:-1], y.shape[-1]))  # type: ignore[no-any-return]

    return map_rows(x, on_rows) if type(x) is Lazy else run(program, (x,), weights, None, None)[0]


HELPERS = {"padded": padded, "by_rows": by_rows, "computed": computed} | cached_calls.HELPERS
"""What the code of a compiled trace calls."""


class CachedProgram(NamedTuple):
    program: object
    profile: Callable[[], "KeyProfile"]
    """Of the keys that it writes. It is made at its first use."""


class Bound(NamedTuple):
    compiled: Compiled
    kept: list[Any]
    programs: list[object] | None
    """None if the module's own code runs."""
    is_native: bool
    reason: str
    cached: Sequence[CachedProgram] = ()


def _is_plain(tensor: Tensor | None) -> bool:
    return tensor is None or (
        type(tensor) in (Tensor, nn.Parameter) and tensor.device.type in ("cpu", "meta")
    )


class _Weights(NamedTuple):
    layer: QuantizedLinear | FloatLinear | None
    """None while it is on the meta device."""
    smooth_scale: Tensor | None


def _int8_layers(modules: Sequence[nn.Module]) -> dict[tuple[int, ...], _Weights]:
    """By the identities of their weight and their bias."""
    found = {}
    for module in modules:
        weights, shown = (vars(module).get(name) for name in ("_onepass", "_onepass_shown"))
        if shown and (weights is None or hasattr(weights, "layer")):
            parts = (getattr(weights, name, None) for name in _Weights._fields)
            found[tuple(map(id, shown.values()))] = _Weights(*parts)
    return found


def _layers_of(step: Step) -> Sequence[Layer]:
    if isinstance(step, _steps.Mlp):
        return [each for each in (step.up, step.gate, step.down) if isinstance(each, Layer)]
    return step.layers if isinstance(step, _steps.Linear) else ()


def _read_alike(first: _Weights, second: _Weights) -> bool:
    """Whether one product can serve both."""
    a, b = first.smooth_scale, second.smooth_scale
    return a is None or b is None or torch.equal(a, b)


def _with_layers(step: Step, weights: Mapping[Layer, _Weights]) -> list[Step]:
    if isinstance(step, _steps.Mlp):
        gate = weights[step.gate].layer if step.gate in weights else step.gate
        return [step._replace(up=weights[step.up].layer, down=weights[step.down].layer, gate=gate)]
    if not isinstance(step, _steps.Linear):
        return [step]
    own = [weights[each] for each in step.layers]
    groups = [own] if all(_read_alike(own[0], each) for each in own) else [[each] for each in own]
    return [step._replace(layers=tuple(each.layer for each in group)) for group in groups]


def _weights_of(
    segments: Sequence[Segment], values: Mapping[str, Any], modules: Sequence[nn.Module]
) -> tuple[dict[Layer, _Weights], str]:
    """With why they suit no native program, or nothing. Raises Mismatch if they suit none."""
    int8, weights = _int8_layers(modules), {}
    steps = [step for part in segments for step in part.steps]
    for layer in (layer for step in steps for layer in _layers_of(step)):
        weight = values[str(layer.weight.target)]
        bias = None if layer.bias is None else values[str(layer.bias.target)]
        if found := int8.get(tuple(id(each) for each in (weight, bias) if each is not None)):
            weights[layer] = found
        elif _is_plain(weight) and _is_plain(bias):
            weights[layer] = _Weights(FloatLinear(weight, bias, layer.is_transposed), None)
        else:
            raise Mismatch(f"one of its weights is a {type(weight).__name__}")
    if any(isinstance(each.layer, FloatLinear) for each in weights.values()):
        return weights, "some of its layers are in float"
    mlps = [step for step in steps if isinstance(step, _steps.Mlp) and step.gate in weights]
    is_alike = all(_read_alike(weights[mlp.up], weights[mlp.gate]) for mlp in mlps)
    return weights, "" if is_alike else "its gate is smoothed apart"


def _steps_of(part: Segment, weights: Mapping[Layer, _Weights]) -> list[Step]:
    return [each for step in part.steps for each in _with_layers(step, weights)]


def _programs(
    compiled: Compiled, values: Mapping[str, Any], modules: Sequence[nn.Module]
) -> tuple[list[object] | None, bool]:
    """With whether they are native. Raises Mismatch if there are none for these weights."""
    tensors = [values[name] for name in compiled.operands]
    if not all(map(_is_plain, tensors)):
        raise Mismatch("its parameters are not all plain tensors on the CPU")
    weights, obstacle = _weights_of(compiled.segments, values, modules)
    if obstacle and not compiled.is_packable:
        raise Mismatch(obstacle)
    tensors += [values[str(layer.weight.target)] for layer in weights]
    if any(tensor.is_meta for tensor in tensors):
        return None, not obstacle
    parts = [(part, _steps_of(part, weights)) for part in compiled.segments]
    if obstacle:
        return [interpreter.Program(steps, part.results) for part, steps in parts], False
    return [_core.pack_program(part.widths, steps, part.results) for part, steps in parts], True


def _cached_programs(
    compiled: Compiled, values: Mapping[str, Any], modules: Sequence[nn.Module]
) -> list[CachedProgram]:
    """None at all if a source is projected in float."""
    try:
        weights, obstacle = _weights_of([each.segment for each in compiled.cached], values, modules)
    except Mismatch as reason:
        weights, obstacle = {}, str(reason)
    if obstacle:
        _LOG.info("a cache stays in float, since %s", obstacle)
        return []
    programs = []
    for part, names in compiled.cached:
        steps, held = _steps_of(part, weights), [values[name] for name in names]
        ends = (p + 1 for p, step in enumerate(steps) if isinstance(step, _steps.CacheWrite))
        profile = functools.partial(key_profile, part.widths[0], steps[: next(ends, 0)], held)
        program = _core.pack_program(part.widths, steps, part.results)
        programs.append(CachedProgram(program, functools.cache(profile)))
    return programs


def bind(compiled: Compiled, kept: list[Any], modules: Sequence[nn.Module]) -> Bound:
    """`kept` is what `compiled.bind` gave for these modules."""
    if compiled.reason:
        return Bound(compiled, kept, None, False, compiled.reason)
    values = dict(zip(compiled.kept, kept, strict=True))
    try:
        programs, is_native = _programs(compiled, values, modules)
    except Mismatch as reason:
        return Bound(compiled, kept, None, False, str(reason))
    has_cached = programs is not None and is_native and compiled.cached
    cached = _cached_programs(compiled, values, modules) if has_cached else ()
    return Bound(compiled, kept, programs, is_native, "", cached)
