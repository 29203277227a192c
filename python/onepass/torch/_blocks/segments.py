"""Cuts a layer's steps into programs, between which its cache is updated."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onepass._patterns.lowering import Lowering
from onepass._steps import Columns, Result, Step

_OPERANDS = ("gamma", "beta", "vector", "cos", "sin", "mask", "bias", "k", "v")


class Segment(NamedTuple):
    """One program. `inputs`, `operands` and `handed_on` are numbered as in the whole layer."""

    inputs: list[int]
    operands: list[int]
    widths: list[int]
    steps: list[Step]
    results: list[Result]
    """Those that were asked for, and then the values `handed_on` to later programs."""
    handed_on: list[int]


def _values(step: Step) -> Iterator[int]:
    return (field.value for field in step if isinstance(field, Columns))


def operands_of(step: Step) -> dict[str, int]:
    return {n: v for n, v in step._asdict().items() if n in _OPERANDS and isinstance(v, int)}


def stages_of(lowering: Lowering, inputs: Mapping[int, int], operands: Sequence[int]) -> list[int]:
    """The first program that can have each value, given the same for the inputs and operands."""
    stages = [inputs.get(value, 0) for value in range(len(lowering.widths))]
    for step, results in lowering.steps:
        needed = (
            *(stages[v] for v in _values(step)),
            *(operands[o] for o in operands_of(step).values()),
        )
        for value in results:
            stages[value] = max(needed)
    return stages


def segment(
    lowering: Lowering, stages: Sequence[int], stage: int, wanted: Sequence[Result], first: set[int]
) -> Segment:
    """The program of a stage. The operands in `first` come before the others."""
    # A step without results writes an int8 cache, which needs no stages.
    staged = [(stages[made[0]] if made else 0, step, made) for step, made in lowering.steps]
    own = [(step, results) for at, step, results in staged if at == stage]
    made = [value for _, results in own for value in results]
    read = [*(value for step, _ in own for value in _values(step)), *(r.x.value for r in wanted)]
    # The results take the type of the first input, so that is the layer's own.
    (rows,) = (value for value, term in lowering.inputs.items() if term.is_hidden)
    inputs = [value for value in dict.fromkeys([rows, *read]) if value not in made]
    used = {operand: None for step, _ in own for operand in operands_of(step).values()}
    operands = sorted(used, key=lambda operand: operand not in first)
    later = {value for at, step, _ in staged if at > stage for value in _values(step)}
    handed_on = [value for value in made if value in later]
    places = {value: place for place, value in enumerate((*inputs, *made))}

    def renumbered(item: Any) -> Any:
        fields = item._asdict().items()
        values = {n: c._replace(value=places[c.value]) for n, c in fields if isinstance(c, Columns)}
        return item._replace(
            **values, **{n: operands.index(o) for n, o in operands_of(item).items()}
        )

    whole = [Result(Columns(value, 0, lowering.widths[value]), 0, True) for value in handed_on]
    return Segment(
        inputs,
        operands,
        [lowering.widths[value] for value in inputs],
        [renumbered(step) for step, _ in own],
        [renumbered(result) for result in (*wanted, *whole)],
        handed_on,
    )
