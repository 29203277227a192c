"""Turns the hidden terms of a layer into the steps of a program."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from onepass import _steps
from onepass._patterns.activations import activations
from onepass._patterns.attention import Attention, Mask, attentions, parts_of
from onepass._patterns.heads import Heads, Rotary, Views
from onepass._patterns.norms import Norm, flaw_of, norms
from onepass._patterns.products import Product, activated_products, plain_products
from onepass._patterns.terms import FLOATS, Mismatch, Term, bare, either, is_vector, operand, power
from onepass._patterns.views import Axis, Table, columns_in, leading_axes, places
from onepass._steps import Columns, Step

_LARGEST_CACHED_HEAD = 512


class Masks(NamedTuple):
    """An operand that is the sum of these."""

    parts: tuple[Mask, ...]


Operand = Term | Table | Masks


def terms_in(operand: Operand) -> list[Term]:
    if isinstance(operand, Masks):
        return [mask.term for mask in operand.parts]
    return [operand.term if isinstance(operand, Table) else operand]


def _is_shared(mask: Mask) -> bool:
    return (mask.term.shape or ())[-3:-2] in ((), (1,))


class Cached(NamedTuple):
    """An int8 cache, which stands for a term of keys and one of values."""

    place: int
    values: Term
    written: tuple[Term, Term] | None
    """The hidden keys and values that it gets first."""


class UnknownTermError(Mismatch):
    """No step computes `term`."""

    def __init__(self, term: Term) -> None:
        super().__init__(f"no step has its {term.op or 'operator'}")
        self.term = term


class Lowering:
    """Emits the steps for the terms that it is asked for. Each method may raise Mismatch.

    Values are numbered as they are needed, row inputs among them. Layers are the terms' own.
    """

    def __init__(
        self, terms: Sequence[Term], rows: Term, caches: Mapping[Term, Cached] = {}
    ) -> None:
        """All hidden terms descend from `rows`. `caches` go by their keys."""
        self._caches = caches
        self.steps: list[tuple[Step, range]] = []
        """Each with its results."""
        self.widths: list[int] = []
        self.inputs: dict[int, Term] = {}
        """They broadcast to the rows."""
        self.operands: list[Operand] = []
        self._rows, self._axes = rows, leading_axes((rows.shape or ())[:-1])
        self._views = Views(self._leading)
        self._done: dict[Hashable, Columns] = {}
        for term in terms:
            if term.is_hidden and not term.op and term is not rows:
                raise UnknownTermError(term)
        self.attentions: dict[Term, Attention] = {}
        for term, found in attentions(terms, self._views):
            if isinstance(found, Mismatch):
                raise found
            self.attentions[term] = found
        orders = {each.tokens_first for each in self.attentions.values()}
        if len(orders) > 1 or (orders and len(self._axes) != 2):
            raise Mismatch("its rows are not one batch of sequences")
        self.tokens_first = True in orders
        taken: set[Term] = set()
        products = activated_products(terms, taken)
        products += plain_products(terms, taken)
        self._products = {term: product for product in products for term in product.results}

    def _leading(self, term: Term) -> tuple[Axis, ...]:
        """Those of a term that is computed row by row, which `_computed` then has to show."""
        if term is self._rows:
            return self._axes
        found = {self._views.of(each).axes[:-1] for each in term.args if each.is_hidden}
        axes = found.pop()
        if found or columns_in(*axes) > 1 or len(places(*axes)) != len(places(*self._axes)):
            raise UnknownTermError(term)
        return axes

    def _operand(self, value: Operand) -> int:
        terms = terms_in(value)
        if any(term.is_hidden for term in terms):
            raise Mismatch("its mask or its factors depend on its hidden states")
        if not isinstance(value, Masks) and terms[0].dtype not in FLOATS:
            raise Mismatch(f"one of its factors holds {terms[0].dtype}")
        if value not in self.operands:
            self.operands.append(value)
        return self.operands.index(value)

    def _values(self, *widths: int) -> list[Columns]:
        self.widths += widths
        first = len(self.widths) - len(widths)
        return [Columns(first + place, 0, width) for place, width in enumerate(widths)]

    def _emit(self, step: Step, *widths: int) -> list[Columns]:
        results = self._values(*widths or (step[0].width,))
        self.steps.append((step, range(results[0].value, len(self.widths))))
        return results

    def _scaled(self, x: Columns, factor: float) -> Columns:
        return x if factor == 1 else self._emit(_steps.Scale(x, factor))[0]

    def result(self, term: Term) -> Columns:
        """Of rows that are laid out as the input is."""
        is_alike = (term.shape or ())[:-1] == (self._rows.shape or ())[
            :-1
        ] and term.dtype == self._rows.dtype
        if not is_alike or self._views.of(term).axes[:-1] != self._axes:
            raise Mismatch("it returns more than rows like its input, such as attention weights")
        return self._columns(term)

    def cached(self, term: Term) -> tuple[Columns, int]:
        """Of `[B, H, S, D]`, with H."""
        view = self._views.of(term)
        heads, factor, repeats = self._views.heads(view)
        usual = [places(self._axes[0]), (), places(self._axes[-1]), ()]
        is_usual = [*map(places, view.axes)] == usual and columns_in(view.axes[1]) == heads.number
        if not is_usual or repeats != 1 or self.tokens_first or len(self._axes) != 2:
            raise Mismatch("what it caches is not laid out by batch, head and token")
        return self._scaled(self._heads(heads), factor), heads.number

    def write(self, k: Term, v: Term, place: int, mask: int | None) -> None:
        """Appends `[B, H, S, D]` to an int8 cache."""
        if k.shape != v.shape or (k.width or 0) > _LARGEST_CACHED_HEAD:
            raise Mismatch(f"its keys and values are not of one size up to {_LARGEST_CACHED_HEAD}")
        (keys, heads), (values, _) = self.cached(k), self.cached(v)
        self.steps.append((_steps.CacheWrite(keys, values, place, heads, mask), range(0)))

    def _columns(self, term: Term) -> Columns:
        view = self._views.of(term)
        if term in self._products or (view.source is term and term not in self.attentions):
            return self._computed(term)
        if (found := view.columns()) is None or not isinstance(view.source, Term):
            raise UnknownTermError(term)
        start, width, factor = found
        whole = self._computed(view.source)
        return self._scaled(Columns(whole.value, whole.start + start, width), factor)

    def _beside(self, term: Term, other: Term) -> Columns:
        """Of a term that is combined with `other`, element by element."""
        view = self._views.of(other)
        if term.is_hidden and self._views.of(term).axes[:-1] == view.axes[:-1]:
            if term.width == other.width:
                return self._columns(term)
        elif not term.is_hidden and view.axes[:-1] == self._axes and term.dtype in FLOATS:
            pairs = zip((term.shape or ())[::-1], (other.shape or ())[::-1], strict=False)
            if len(term.shape or ()) <= len(view.axes) and all(a in (1, b) for a, b in pairs):
                (columns,) = self._values(other.width or 0)
                self.inputs[columns.value] = term
                return columns
        raise Mismatch("it combines its rows with a value of another shape")

    def _computed(self, term: Term) -> Columns:
        if term not in self._done:
            self._done[term] = self._compute(term)
        return self._done[term]

    def _compute(self, term: Term) -> Columns:
        if term is self._rows:
            (columns,) = self._values(term.width or 0)
            self.inputs[columns.value] = term
            return columns
        if product := self._products.get(term):
            self._done.update(zip(product.results, self._product(product), strict=True))
            return self._done[term]
        if term.op == "linear":  # It is part of a product that nothing has asked for.
            return self._product(Product({"": term}, [term]))[0]
        if attention := self.attentions.get(term):
            return self._attention(attention)
        for norm in norms(term):
            vectors = [each for each in (norm.gamma, norm.beta) if each]
            if not flaw_of(norm) and all(is_vector(each, term.width) for each in vectors):
                return self._norm(self._columns(norm.x), norm, term.width or 0)
        for name, x in activations(term, loosely=True):
            return self._emit(_steps.Activate(self._columns(x), name))[0]
        base, exponent = power(term)
        for name, x in activations(base) if exponent == 2 else ():
            if name == "relu":
                return self._emit(_steps.Activate(self._columns(x), name, self._columns(x)))[0]
        for first, second in either(term, "mul"):
            if first.is_hidden and not second.is_hidden and is_vector(second, first.width):
                vector = self._operand(operand(second))
                return self._emit(_steps.Scale(self._columns(first), vector=vector))[0]
            for name, x in activations(first, loosely=True) if first.is_hidden else ():
                up = self._beside(second, first)
                return self._emit(_steps.Activate(self._columns(x), name, up))[0]
        for first, second in either(term, "add"):
            if first.is_hidden and second.number is None:
                return self._emit(_steps.Add(self._columns(first), self._beside(second, first)))[0]
        raise UnknownTermError(bare(term))

    def _norm(self, x: Columns, norm: Norm, size: int) -> Columns:
        gamma, beta = (
            None if each is None else self._operand(each) for each in (norm.gamma, norm.beta)
        )
        is_rms = norm.kind == "rms_norm"
        return self._emit(
            _steps.Norm(x, size, is_rms, norm.epsilon, gamma, beta, norm.gamma_offset)
        )[0]

    def _product(self, product: Product) -> list[Columns]:
        x = self._columns(product.rows)
        layers = {name: term.attrs["layer"] for name, term in product.layers.items()}
        last = product.layers.get("down") or next(iter(product.layers.values()))
        residual = None if product.residual is None else self._beside(product.residual, last)
        step: Step = _steps.Linear(
            x, (*layers.values(),), product.activation, product.half, residual
        )
        if "down" in layers:
            gate = layers.get("gate", product.half)
            step = _steps.Mlp(
                x, layers["up"], layers["down"], product.activation or "", gate, residual
            )
        return self._emit(step, *(term.width or 0 for term in product.results))

    def _heads(self, heads: Heads) -> Columns:
        if heads not in self._done:
            if not heads.changes:
                span = (heads.number - 1) * heads.stride + heads.size
                whole = self._computed(heads.rows)
                x = Columns(whole.value, whole.start + heads.start, span)
                if heads.stride != heads.size:
                    step = _steps.Gather(x, heads.size, heads.stride)
                    (x,) = self._emit(step, heads.number * heads.size)
            else:
                x = self._heads(heads._replace(changes=heads.changes[:-1]))
                if isinstance(change := heads.changes[-1], Rotary):
                    cos, sin = map(self._operand, (change.cos, change.sin))
                    (x,) = self._emit(_steps.Rotary(x, heads.size, *change[:2], cos, sin))
                else:
                    x = self._norm(x, change, heads.size)
            self._done[heads] = x
        return self._done[heads]

    def _attention(self, found: Attention) -> Columns:
        q, batch = self._heads(found.q), (self._rows.shape or ())[self.tokens_first]
        for given in (each for each in (found.k, found.v) if isinstance(each, Term)):
            if (given.shape or ())[0] != batch or given.width != found.q.size:
                raise Mismatch("the keys and values that it is given do not fit its queries")
        # Only a mask without an axis for the heads is scanned in little time.
        masks = [part for whole in found.masks for part in parts_of(whole)]
        if sum(map(_is_shared, masks)) != 1 or len(masks) != 2:
            masks = [*found.masks]
        shared = tuple(filter(_is_shared, masks))
        others = tuple(mask for mask in masks if not _is_shared(mask))
        mask, bias, *_ = (
            *(self._operand(Masks(each)) for each in (shared, others) if each),
            None,
            None,
        )
        options = found.scale, found.causal, found.softcap, mask, bias
        cache = self._caches.get(found.k) if isinstance(found.k, Term) else None
        step: Step
        if cache and cache.values is found.v:
            if cache.written:
                self.write(*cache.written, cache.place, mask)
            step = _steps.CacheRead(q, cache.place, found.q.number, found.num_kv_heads, *options)
        else:
            k, v = (
                self._heads(e) if isinstance(e, Heads) else self._operand(e)
                for e in (found.k, found.v)
            )
            step = _steps.Attention(q, k, v, found.q.number, found.num_kv_heads, *options)
            # The few queries that meet a float cache would not repay rounding its keys.
            step = step._replace(quantize=isinstance(k, Columns))
        return self._emit(step, self._views.of(found.product).elements.size)[0]
