"""Runs a program step by step, for a layer whose linear layers are not all in int8."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onepass import _steps
from onepass._activations import gated_activation
from onepass._attention import attention, rotary
from onepass._norms import layer_norm, rms_norm
from onepass._steps import Columns, Result, Step
from onepass.torch._ops.formulas import ACTIVATIONS

_OPTIONS = "num_heads", "num_kv_heads", "scale", "causal", "softcap"


class FloatLinear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    is_transposed: bool

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight.t() if self.is_transposed else self.weight
        return torch.nn.functional.linear(x, weight, self.bias)


class Program(NamedTuple):
    """Its layers are functions of rows."""

    steps: Sequence[Step]
    results: Sequence[Result]


def _activated(x: Tensor, activation: str | None, half: str | None = None) -> Tensor:
    if activation is None or half is None:
        return ACTIVATIONS[activation](x)
    return gated_activation(x, activation=activation, gate=half)  # type: ignore[no-any-return]


class _Call:
    def __init__(
        self,
        rows: Sequence[Tensor],
        operands: Sequence[Tensor],
        lengths: Tensor | None,
        positions: Tensor | None,
    ) -> None:
        self.values, self.operands = list(rows), operands
        self.lengths, self.positions = lengths, positions

    def rows(self, columns: Columns) -> Tensor:
        return self.values[columns.value].narrow(-1, columns.start, columns.width)

    def operand(self, place: int | None) -> Tensor | None:
        return None if place is None else self.operands[place]

    def plus(self, y: Tensor, residual: Columns | None) -> Tensor:
        return y if residual is None else y.add_(self.rows(residual))

    def results(self, step: Step) -> list[Tensor]:
        x = self.rows(step[0])
        if isinstance(step, _steps.Linear):
            products = (_activated(layer(x), step.activation, step.half) for layer in step.layers)
            return [self.plus(y, step.residual) for y in products]
        return [self.result(step, x)]

    def result(self, step: Step, x: Tensor) -> Tensor:
        y = x
        match step:
            case _steps.Norm(_, size, is_rms, epsilon, gamma, beta, offset):
                x, weight, bias = x.unflatten(-1, (-1, size)), *map(self.operand, (gamma, beta))
                if is_rms:
                    y = rms_norm(x, weight, epsilon=epsilon, gamma_offset=offset)
                    y = y if bias is None else y.add_(bias)
                else:
                    y = layer_norm(x, weight, bias, epsilon=epsilon, gamma_offset=offset)
                return torch.flatten(y, -2)
            case _steps.Mlp(_, up, down, activation, gate, residual):
                if callable(gate):
                    y = gated_activation(gate(x), activation=activation, up=up(x))
                else:
                    y = _activated(up(x), activation, gate)
                return self.plus(down(y), residual)
            case _steps.Activate(_, activation, up):
                return (
                    _activated(x, activation)
                    if up is None
                    else _activated(x, activation) * self.rows(up)
                )
            case _steps.Add(_, other):
                return x + self.rows(other)
            case _steps.Scale(_, factor, vector):
                return x * (factor if vector is None else factor * self.operands[vector])
            case _steps.Gather(_, size, stride):
                return x.unfold(-1, size, stride).flatten(-2)
            case _steps.Rotary(_, size, rotated, interleaved, cos, sin):
                tables = self.operands[cos], self.operands[sin], self.positions, self.lengths
                y = rotary(
                    x,
                    *tables,
                    num_heads=x.shape[-1] // size,
                    interleaved=interleaved,
                    rotated=rotated,
                )
            case _steps.Attention(_, Columns() as k, Columns() as v):
                mask, bias = map(self.operand, (step.mask, step.bias))
                positions = None if mask is None and bias is None else self.positions
                given = x, self.rows(k), self.rows(v), self.lengths, bias, positions
                options = {name: getattr(step, name) for name in _OPTIONS}
                y = attention(*given, mask=mask, **options)
            case _:
                raise AssertionError(step)
        return y  # type: ignore[no-any-return]


def run_program(
    program: Program,
    rows: Sequence[Tensor],
    operands: Sequence[Tensor],
    lengths: Tensor | None,
    positions: Tensor | None,
) -> tuple[Tensor, ...]:
    """As the native one, for a layer that has no cache."""
    call = _Call(rows, operands, lengths, positions)
    for step in program.steps:
        call.values += call.results(step)
    # A view could not be detached in place, as the module's own result can.
    return tuple(call.rows(result.x).contiguous().detach() for result in program.results)
