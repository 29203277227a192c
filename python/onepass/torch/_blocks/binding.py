"""Gives a compiled trace the weights of one module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onepass import _core, _steps
from onepass._attention import real_tokens
from onepass._linear import QuantizedLinear
from onepass._patterns.terms import Mismatch
from onepass._steps import Step
from onepass.torch._blocks import interpreter
from onepass.torch._blocks.compiler import Compiled
from onepass.torch._blocks.interpreter import FloatLinear
from onepass.torch._padding import OPTION, Lazy, Packing, computed, map_rows, run_layer
from onepass.torch._tracing.terms import Layer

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
        return y.view(*rows.shape[:-1], y.shape[-1])

    return map_rows(x, on_rows) if type(x) is Lazy else run(program, (x,), weights, None, None)[0]


HELPERS = {"padded": padded, "by_rows": by_rows, "computed": computed}
"""What the code of a compiled trace calls."""


class Bound(NamedTuple):
    compiled: Compiled
    kept: list[Any]
    programs: list[object] | None
    """None if the module's own code runs."""
    is_native: bool
    reason: str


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


def _programs(
    compiled: Compiled, values: Mapping[str, Any], modules: Sequence[nn.Module]
) -> tuple[list[object] | None, bool]:
    """With whether they are native. Raises Mismatch if there are none for these weights."""
    int8, weights, tensors = _int8_layers(modules), {}, [values[name] for name in compiled.operands]
    if not all(map(_is_plain, tensors)):
        raise Mismatch("its parameters are not all plain tensors on the CPU")
    steps = [step for part in compiled.segments for step in part.steps]
    for layer in (layer for step in steps for layer in _layers_of(step)):
        weight = values[str(layer.weight.target)]
        bias = None if layer.bias is None else values[str(layer.bias.target)]
        tensors.append(weight)
        if found := int8.get(tuple(id(each) for each in (weight, bias) if each is not None)):
            weights[layer] = found
        elif _is_plain(weight) and _is_plain(bias):
            weights[layer] = _Weights(FloatLinear(weight, bias, layer.is_transposed), None)
        else:
            raise Mismatch(f"one of its weights is a {type(weight).__name__}")
    mlps = [step for step in steps if isinstance(step, _steps.Mlp) and step.gate in weights]
    is_int8 = not any(isinstance(each.layer, FloatLinear) for each in weights.values())
    is_native = is_int8 and all(_read_alike(weights[m.up], weights[m.gate]) for m in mlps)
    if not (is_native or compiled.is_packable):
        raise Mismatch(
            "its gate is smoothed apart" if is_int8 else "some of its layers are in float"
        )
    if any(tensor.is_meta for tensor in tensors):
        return None, is_native
    programs: list[object] = []
    for part in compiled.segments:
        steps = [each for step in part.steps for each in _with_layers(step, weights)]
        if is_native:
            programs.append(_core.pack_program(part.widths, steps, part.results))
        else:
            programs.append(interpreter.Program(steps, part.results))
    return programs, is_native


def bind(compiled: Compiled, kept: list[Any], modules: Sequence[nn.Module]) -> Bound:
    """`kept` is what `compiled.bind` gave for these modules."""
    if compiled.reason:
        return Bound(compiled, kept, None, False, compiled.reason)
    try:
        return Bound(
            compiled,
            kept,
            *_programs(compiled, dict(zip(compiled.kept, kept, strict=True)), modules),
            "",
        )
    except Mismatch as reason:
        return Bound(compiled, kept, None, False, str(reason))
