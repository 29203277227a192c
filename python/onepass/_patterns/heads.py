"""How rows are split into heads, and the norms and rotary embeddings that the heads go through."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onepass._patterns.norms import Norm, flaw_of, norms
from onepass._patterns.terms import Mismatch, Term, bare, is_vector
from onepass._patterns.views import Axis, Table, View, leading_axes, places

LAYOUTS = ("reshape", "unsqueeze", "squeeze", "transpose", "expand", "slice", "half", "concat")
_DEEPEST = 64
_NOT_ROTARY = "it changes its heads by more than a norm, a rotary embedding and a factor"


class Rotary(NamedTuple):
    """As `onepass.rotary` takes it. The tables have `rotated` columns, or half as many."""

    rotated: int
    interleaved: bool
    cos: Table
    sin: Table


class Heads(NamedTuple):
    """`number` runs of `size` columns of `rows`, `stride` apart, and then `changes` to each."""

    rows: Term
    start: int
    number: int
    size: int
    stride: int
    changes: tuple[Norm | Rotary, ...] = ()


def _of_rank_three(term: Term) -> tuple[Axis, ...]:
    if term.shape is None or len(term.shape) != 3:
        raise Mismatch(_NOT_ROTARY)
    return leading_axes(term.shape[:2])


def _rotary(elements: NDArray[Any], own: NDArray[Any], tables: list[Table]) -> tuple[Rotary, float]:
    """Of `[heads, size]` elements whose places in the rows are `own`. Also gives their factor."""
    is_swapped = (elements["column"][..., :1] != own[..., None]).astype(int)
    order = np.concatenate([is_swapped, 1 - is_swapped], -1)
    column, factor, table, entry = (
        np.take_along_axis(elements[name], order, -1)
        for name in ("column", "factor", "table", "entry")
    )
    rotated, scale = int((column[0, :, 1] >= 0).sum()), float(factor[0, 0, 0])
    turned, index, half = np.s_[:, :rotated], np.arange(rotated), rotated // 2
    if (
        half
        and rotated % 2 == 0
        and (column[..., 0] == own).all()
        and (factor[..., 0] == scale).all()
        and (table[turned] == table[0, 0]).all()
        and (table[0, 0] >= 0).all()
        and (table[:, rotated:] < 0).all()
        and (column[:, rotated:, 1] < 0).all()
    ):
        cos, sin = (tables[each] for each in table[0, 0])
        for interleaved in (False, True):
            is_first = index % 2 == 0 if interleaved else index < half
            sign, pair = np.where(is_first, 1, -1), index // 2 if interleaved else index % half
            if (
                cos.width == sin.width in (rotated, half)
                and (
                    column[turned][..., 1] == own[turned] + sign * (1 if interleaved else half)
                ).all()
                and (factor[turned][..., 1] == -sign * scale).all()
                and (entry[turned] == (index if cos.width == rotated else pair)[:, None]).all()
            ):
                return Rotary(rotated, interleaved, cos, sin), scale
    raise Mismatch(_NOT_ROTARY)


class Views:
    """Gives the view of any hidden term, back to rows that something else has computed.

    `leading` gives the axes but the last of such rows. By default they are `[B, S, W]`.
    """

    def __init__(self, leading: Callable[[Term], tuple[Axis, ...]] = _of_rank_three) -> None:
        self._leading = leading
        self._tables: list[Table] = []
        self.known: dict[Term, View | Mismatch] = {}

    def of(self, term: Term, depth: int = 0) -> View:
        if term not in self.known:
            try:
                self.known[term] = self._find(term, depth)
            except Mismatch as reason:
                self.known[term] = reason
        if isinstance(found := self.known[term], Mismatch):
            raise Mismatch(*found.args)
        return found

    def _find(self, term: Term, depth: int) -> View:
        if not term.is_hidden or term.shape is None or depth > _DEEPEST:
            raise Mismatch("its heads do not come from rows of a known shape")
        try:
            view = self._followed(term, depth + 1)
        except Mismatch:
            if len(term.shape) != 3:
                raise
            view = None
        if view is None and term.width is None:
            raise Mismatch("the width of its rows is not known")
        return view or View.whole(term, self._leading(term), term.width or 0)

    def _followed(self, term: Term, depth: int) -> View | None:
        shape, op = term.shape or (), term.op
        if op in LAYOUTS:
            return self._moved(term, *(self.of(each, depth) for each in term.args))
        if len(shape) > 3 and (norm := next(norms(term), None)):
            return self._normalized(norm, self.of(norm.x, depth))
        if term.is_float_cast or op == "neg":
            return self.of(term.args[0], depth).scaled(-1 if op == "neg" else 1)
        hidden = [each for each in term.args if each.is_hidden]
        if op in ("mul", "div") and len(hidden) == 1 and (op == "mul" or term.args[0].is_hidden):
            (other,) = (each for each in term.args if not each.is_hidden)
            if number := bare(other).number:
                return self.of(hidden[0], depth).scaled(number if op == "mul" else 1 / number)
            if op == "mul" and len(shape) > 3:
                return self.of(hidden[0], depth).times(other, self._tables)
        if op in ("add", "sub") and len(hidden) == 2 and len(shape) > 3:
            first, second = (self.of(each, depth) for each in hidden)
            if first.has_tables and second.has_tables:
                return first.plus(second.scaled(-1 if op == "sub" else 1))
        return None

    @staticmethod
    def _moved(term: Term, view: View, *others: View) -> View:
        if term.op == "transpose":
            return view.transposed(term.attrs["perm"])
        if term.op == "slice":
            return view.sliced(term.attrs["axis"], term.attrs["part"])
        if term.op == "half":
            half = view.elements.shape[-1] // 2
            return view.sliced(-1, slice(half, None) if term.attrs["second"] else slice(half))
        if term.op == "concat":
            return view.joined(others, term.attrs["axis"])
        return (view.expanded if term.op == "expand" else view.reshaped)(term.shape or ())

    def _normalized(self, norm: Norm, view: View) -> View:
        heads, factor, repeats = self.heads(view)
        vectors = [each for each in (norm.gamma, norm.beta) if each]
        if flaw := flaw_of(norm):
            raise Mismatch(flaw)
        if (
            factor != 1
            or repeats != 1
            or any(v.is_hidden or not is_vector(v, heads.size) for v in vectors)
        ):
            raise Mismatch(_NOT_ROTARY)
        return View.whole(
            heads._replace(changes=(*heads.changes, norm)), view.axes[:-1], heads.size
        )

    def heads(self, view: View) -> tuple[Heads, float, int]:
        """The heads along a view's last axis, their factor, and how often each is repeated."""
        if not view.axes or places(view.axes[-1]):
            raise Mismatch("its heads are not made of columns")
        elements = view.elements.reshape(-1, size := view.elements.shape[-1])
        columns = elements["column"].reshape(len(elements), -1)
        starts = np.where(columns < 0, columns.max(), columns).min(1)
        repeats = int((starts == starts[0]).sum())
        number = len(starts) // repeats
        stride = int(starts[repeats] - starts[0]) if number > 1 else size
        regular = starts[0] + np.arange(len(starts)) // repeats * stride
        if stride < size or len(starts) % repeats or (starts != regular).any():
            raise Mismatch("its heads are not evenly spaced columns")
        own, factor = regular[:, None] + np.arange(size), float(elements["factor"][0, 0, 0])
        changes: tuple[Rotary, ...] = ()
        if view.has_tables:
            rotary, factor = _rotary(elements, own, self._tables)
            changes = (rotary,)
        elif (elements["column"][..., 0] != own).any() or (
            elements["factor"][..., 0] != factor
        ).any():
            raise Mismatch(_NOT_ROTARY)
        if isinstance(view.source, Term):
            return (
                Heads(view.source, int(starts[0]), number, size, stride, changes),
                factor,
                repeats,
            )
        before = view.source
        assert isinstance(before, Heads)
        if (starts[0], number, size) != (0, before.number, before.size):
            raise Mismatch("it splits its heads again after their norm")
        return before._replace(changes=before.changes + changes), factor, repeats
