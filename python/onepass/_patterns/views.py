"""Tells exactly where each element of a reshaped, transposed or sliced value comes from.

A value starts as rows, with a number for each column. The axes that count the rows stay symbols,
so what is found holds for every batch and length.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onepass._patterns.terms import LONGEST_CHAIN, Mismatch, Size, Term

_MOST_ELEMENTS = 1 << 18
_ELEMENT = np.dtype(
    [("column", "i4", 2), ("factor", "f8", 2), ("table", "i4", 2), ("entry", "i4", 2)]
)
"""The sum of two products `factor * column * table[entry]`. A column or a table of -1 is absent."""
_MIXED = "it mixes the axes of its tokens with others"


class Leading(NamedTuple):
    """An axis that counts rows, such as the batch. One of size 1 is left out."""

    place: int
    size: int | str


Axis = tuple[int | Leading, ...]
"""The axes that were merged into it, from the outermost."""


class Table(NamedTuple):
    """A factor that is not hidden, such as cos. In memory it is `[*leading, width]`."""

    term: Term
    leading: tuple[int, ...]
    """The places of the axes of the rows along which it varies."""
    width: int


def leading_axes(shape: Sequence[Size]) -> tuple[Axis, ...]:
    if None in shape or 0 in shape:
        raise Mismatch("its rows are empty, or their shape is not known")
    return tuple(() if s == 1 else (Leading(place, s or 0),) for place, s in enumerate(shape))


def places(*axes: Axis) -> tuple[int, ...]:
    return tuple(f.place for axis in axes for f in axis if isinstance(f, Leading))


def columns_in(*axes: Axis) -> int:
    return math.prod(f for axis in axes for f in axis if isinstance(f, int))


def _fixed(size: int) -> Axis:
    return () if size == 1 else (size,)


def _checked(shape: Sequence[int]) -> Sequence[int]:
    if not 0 < math.prod(shape) <= _MOST_ELEMENTS:
        raise Mismatch(f"its rows are empty, or have over {_MOST_ELEMENTS:,} columns")
    return shape


def _monomial(sizes: Sequence[Size], known: Sequence[str]) -> tuple[int, Counter[str]] | None:
    """The product of these sizes as a number and known symbols."""
    number, symbols = 1, Counter[str]()
    for size in sizes:
        for part in [str(size)] if size in known else str(size).split("*"):
            if part in known:
                symbols[part] += 1
            elif part.isdecimal():
                number *= int(part)
            else:
                return None
    return number, symbols


def _regrouped(axes: Sequence[Axis], shape: Sequence[Size]) -> tuple[Axis, ...]:
    pending: deque[int | Leading] = deque()
    for factor in (factor for axis in axes for factor in axis):
        if isinstance(factor, int) and pending and isinstance(last := pending[-1], int):
            pending[-1] = last * factor
        else:
            pending.append(factor)
    sizes = [f if isinstance(f, int) else f.size for f in pending]
    known = [size for size in sizes if isinstance(size, str)]
    wanted = [_monomial([size], known) for size in shape]
    if wanted.count(None) == 1:  # It takes what the others leave.
        unknown = wanted.index(None)
        whole, part = (
            _monomial(s, known) for s in (sizes, [*shape[:unknown], *shape[unknown + 1 :]])
        )
        if whole and part and part[0]:
            wanted[unknown] = whole[0] // part[0], whole[1] - part[1]
    result = []
    for entry in wanted:
        if entry is None or entry[0] == 0:
            raise Mismatch("the sizes of one of its reshapes are not known")
        (number, symbols), axis = entry, list[int | Leading]()
        while number > 1 or symbols.total():
            if not pending:
                raise Mismatch(_MIXED)
            factor = pending.popleft()
            if isinstance(factor, int) and factor > number > 1 and factor % number == 0:
                pending.appendleft(factor // number)
                factor = number
            size = factor if isinstance(factor, int) else factor.size
            if isinstance(size, str) and symbols[size]:
                symbols[size] -= 1
            elif isinstance(size, int) and number % size == 0:
                number //= size
            else:
                raise Mismatch(_MIXED)
            axis.append(factor)
        result.append(tuple(axis))
    if pending:
        raise Mismatch(_MIXED)
    return tuple(result)


@dataclass(frozen=True, eq=False)
class View:
    """A value in terms of the columns of `source`. A method raises Mismatch if it cannot tell."""

    source: object
    axes: tuple[Axis, ...]
    elements: NDArray[Any]
    """It has the same axes, without their `Leading` parts."""

    @staticmethod
    def whole(source: object, axes: Sequence[Axis], width: int) -> "View":
        """All the columns of `source` in order, with a last axis of `width` after `axes`."""
        shape = _checked([*map(columns_in, axes), width])
        elements = np.zeros(shape, _ELEMENT)
        elements["column"] = elements["table"] = -1
        elements["column"][..., 0] = np.arange(elements.size).reshape(shape)
        elements["factor"][..., 0] = 1
        return View(source, (*axes, _fixed(width)), elements)

    @property
    def has_tables(self) -> bool:
        return bool((self.elements["table"] >= 0).any())

    def columns(self) -> tuple[int, int, float] | None:
        """`(start, width, factor)` if its last axis is neighbouring columns times a number."""
        if not self.axes or places(self.axes[-1]) or columns_in(*self.axes[:-1]) > 1:
            return None
        columns, factors = (self.elements[name][..., 0].ravel() for name in ("column", "factor"))
        if self.has_tables or (np.diff(columns) != 1).any() or (factors != factors[0]).any():
            return None
        return int(columns[0]), len(columns), float(factors[0])

    def reshaped(self, shape: Sequence[Size]) -> "View":
        axes = _regrouped(self.axes, shape)
        return View(self.source, axes, self.elements.reshape([*map(columns_in, axes)]))

    def transposed(self, perm: Sequence[int]) -> "View":
        return View(self.source, tuple(self.axes[a] for a in perm), self.elements.transpose(perm))

    def _resized(self, axis: int, elements: NDArray[Any]) -> "View":
        if places(self.axes[axis]):
            raise Mismatch("it cuts or joins its sequences")
        axes = list(self.axes)
        axes[axis] = _fixed(_checked(elements.shape)[axis])
        return View(self.source, tuple(axes), elements)

    def sliced(self, axis: int, part: slice) -> "View":
        return self._resized(axis, self.elements.take(range(self.elements.shape[axis])[part], axis))

    def joined(self, others: Sequence["View"], axis: int) -> "View":
        for other in others:
            kept = [[*view.axes[:axis], *view.axes[axis:][1:]] for view in (self, other)]
            if other.source != self.source or kept[0] != kept[1] or places(other.axes[axis]):
                raise Mismatch("it joins different values")
        _checked([sum(view.elements.size for view in (self, *others))])
        return self._resized(axis, np.concatenate([v.elements for v in (self, *others)], axis))

    def expanded(self, shape: Sequence[Size]) -> "View":
        added = len(shape) - len(self.axes)
        axes = [*[()] * added, *self.axes]
        for index, size in enumerate(shape):
            if not axes[index] and isinstance(size, int):
                axes[index] = _fixed(size)
        elements = np.broadcast_to(self.elements, _checked([*map(columns_in, axes)]))
        if [*map(places, _regrouped(axes, shape))] != [*map(places, axes)]:
            raise Mismatch(_MIXED)
        return View(self.source, tuple(axes), elements)

    def scaled(self, number: float) -> "View":
        elements = self.elements.copy()
        elements["factor"] *= number
        return replace(self, elements=elements)

    def times(self, term: Term, tables: list[Table]) -> "View":
        """The product with a table, which is added to `tables` if it is new."""
        if term.shape is None or len(term.shape) > len(self.axes) or self.has_tables:
            raise Mismatch("it multiplies its heads by more than a rotary table")
        leading, shape = list[int](), list[int]()
        for size, axis in zip(term.shape[::-1], self.axes[::-1], strict=False):
            if size != 1 and len(axis) == 1 and places(axis):
                leading[:0] = places(axis)
            elif size != 1 and (leading or places(axis) or columns_in(axis) == 1):
                raise Mismatch("it multiplies its heads by more than a rotary table")
            shape.insert(0, 1 if size == 1 else columns_in(axis))
        for _ in range(LONGEST_CHAIN):
            if term.op in ("reshape", "unsqueeze", "squeeze") and term.args[0].width == term.width:
                term = term.args[0]
        if (table := Table(term, tuple(leading), math.prod(shape))) not in tables:
            tables.append(table)
        elements = self.elements.copy()
        elements["table"][..., 0] = tables.index(table)
        elements["entry"][..., 0] = np.arange(table.width).reshape(shape)
        return replace(self, elements=elements)

    def plus(self, other: "View") -> "View":
        is_single = all((view.elements["column"][..., 1] < 0).all() for view in (self, other))
        if not is_single or (self.source, self.axes) != (other.source, other.axes):
            raise Mismatch("it adds more to its heads than a rotary embedding does")
        elements = self.elements.copy()
        for name in _ELEMENT.names or ():
            elements[name][..., 1] = other.elements[name][..., 0]
        return replace(self, elements=elements)
