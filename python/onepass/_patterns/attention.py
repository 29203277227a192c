"""Attention, as one node or spelled out from its product of q and k to its product with v."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from onepass._patterns.heads import LAYOUTS, Heads, Rotary, Views
from onepass._patterns.terms import FLOATS, LONGEST_CHAIN, Mismatch, Term, bare, either, same
from onepass._patterns.views import Axis, View, columns_in, places

HIDING = -9984.0
"""A mask hides a key with this or less. It is -10000, as bfloat16 rounds that."""
_ABSORBING = -1e30
_LOWEST = -3.4028234663852886e38
_RESHAPES = ("reshape", "unsqueeze", "squeeze")


class Mask(NamedTuple):
    """A value that broadcasts to the scores as `[B, H, queries, keys]`.

    One of the kind "added" holds floats. The others are true where a key is "seen" or "hidden".
    """

    term: Term
    kind: Literal["added", "seen", "hidden"]
    hidden_score: float = -math.inf
    """What to add to the score of a hidden key. A finite one absorbs the score, so that a query
    that sees no key weighs them all alike."""


def parts_of(mask: Mask) -> Iterator[Mask]:
    """A bias and a mask that the model has joined, apart. They are smaller than their sum."""
    term = mask.term
    are_alike = term.args and {each.dtype for each in term.args[-2:]} <= {term.dtype, None}
    if mask.kind != "added" or not are_alike:
        yield mask
    elif term.op == "add" and all(each.number is None for each in term.args):
        for each in term.args:
            yield from parts_of(Mask(each, "added"))
    elif (
        term.op == "where"
        and term.args[1].number is None
        and (term.args[2].number or 0) <= _ABSORBING
    ):
        yield Mask(term.args[0], "seen", term.args[2].number or 0)
        yield from parts_of(Mask(term.args[1], "added"))
    else:
        yield mask


class Attention(NamedTuple):
    """`softmax(cap(q k' * scale) + masks) v`. k and v are terms if they are not hidden, as a
    cache's are not, and are then `[B, H, keys, D]`."""

    q: Heads
    k: Heads | Term
    v: Heads | Term
    num_kv_heads: int
    scale: float
    softcap: float
    causal: bool
    """The first query lines up with the first key."""
    masks: tuple[Mask, ...]
    """Their effects add up."""
    product: Term
    """The result before its heads are joined. It is the `source` of the views that follow."""
    tokens_first: bool
    """The rows are `[S, B, W]`."""


class _Scores(NamedTuple):
    q: Term
    k: Term
    scale: float | None
    softcap: float
    causal: bool
    masks: tuple[Mask, ...]
    shapes: list[Term]
    """The values that the masks are applied to."""


def _plain(term: Term) -> Term:
    """The scores or the weights before what changes neither their values nor their last axes."""
    for _ in range(LONGEST_CHAIN):
        term = bare(term)
        if (
            term.op in _RESHAPES
            and term.shape
            and term.shape[-2:] == (term.args[0].shape or ())[-2:]
        ):
            term = term.args[0]
    return term


def _softmax_of(weights: Term) -> Term | None:
    weights = _plain(weights)
    if weights.op == "where":  # Exporters give zeros to a query that sees no key, as we do.
        test, zero, kept = map(bare, weights.args)
        if test.op == "isnan" and zero.number == 0 and same(test.args[0], kept):
            weights = _plain(kept)
    return weights if weights.op == "softmax" else None


def _way_back(term: Term, depth: int = 0) -> list[tuple[Term, int]] | None:
    """The terms from the product of q and k up to this one, and which argument leads back."""
    term = _plain(term)
    if term.op == "matmul":
        return [(term, 0)]
    if depth < LONGEST_CHAIN // 2 and term.op in ("add", "sub", "mul", "div", "where", "tanh"):
        for place, argument in enumerate(term.args):
            if argument.is_hidden and (way := _way_back(argument, depth + 1)):
                return [*way, (term, place)]
    return None


def _spelled_out(softmax: Term) -> _Scores:
    scores = _plain(softmax.args[0])
    if scores.op == "sub" and (top := bare(scores.args[1])).op == "amax":
        is_shift = top.attrs == {"last": True, "keepdims": True} and same(
            top.args[0], scores.args[0]
        )
        scores = scores.args[0] if is_shift else scores
    if (way := _way_back(scores)) is None:
        raise Mismatch("its scores are more than a scaled, capped and masked product")
    factors, masks, shapes, fills = [1.0], list[Mask](), [], []
    for term, place in way[1:]:
        other = term.args[-1 if place < len(term.args) - 1 else -2] if len(term.args) > 1 else term
        number = bare(other).number
        if term.op == "tanh" and len(factors) == 1 and not masks:
            factors.append(1.0)
        elif (term.op, place) in (("mul", 0), ("mul", 1), ("div", 0)) and number and not masks:
            factors[-1] *= number if term.op == "mul" else 1 / number
        elif term.op == "add":
            masks.append(Mask(other, "added"))
        elif term.op == "where" and place and number is not None and number <= HIDING:
            score = number if number <= _ABSORBING else _LOWEST
            masks.append(Mask(term.args[0], "seen" if place == 1 else "hidden", score))
            fills.append(number)
        else:
            raise Mismatch(f"its scores go through a {term.op} that is no constant scale or mask")
        shapes += [term] if masks else []
    if len(masks) > 1 and max(fills, default=-math.inf) > _ABSORBING:
        raise Mismatch("it adds to scores that it has replaced by a moderate number")
    softcap = factors[1] if len(factors) > 1 else 0.0
    if not 0 <= softcap < math.inf:
        raise Mismatch(f"the cap on its scores is {softcap:g}")
    q, k = way[0][0].args
    return _Scores(q, k, factors[0] * (softcap or 1), softcap, False, tuple(masks), shapes)


def _scores_of(product: Term) -> tuple[_Scores, Term] | None:
    """With v. The k of a spelled-out attention is transposed."""
    if product.op == "attention":
        q, k, v, *mask = product.args
        masks = tuple(Mask(term, "seen" if term.dtype == "bool" else "added") for term in mask)
        scale, softcap, causal = (product.attrs[name] for name in ("scale", "softcap", "causal"))
        return _Scores(q, k, scale, softcap, causal, masks, [product] if mask else []), v
    if product.op == "matmul" and (softmax := _softmax_of(product.args[0])):
        return _spelled_out(softmax), product.args[1]
    return None


def _unrepeated(term: Term) -> Term:
    """`[B, H, S, D]` before each head was repeated for the queries that share it."""
    inner = term.args[0] if term.op in _RESHAPES else term
    if inner.op == "expand" and (single := inner.args[0]).op in _RESHAPES:
        own, wide, whole = single.args[0].shape or (), inner.shape or (), term.shape or ()
        is_split = len(own) == 4 and single.shape == (*own[:2], 1, *own[2:])
        if is_split and wide[:2] + wide[3:] == own and whole[:1] + whole[2:] == own[:1] + own[2:]:
            return single.args[0]
    return term


class _Operand(NamedTuple):
    heads: Heads | Term
    number: int
    """Of different heads."""
    size: int
    factor: float
    front: tuple[Axis, ...]
    """Its axes before the last two."""
    tokens: Axis | None


def _given(term: Term, is_transposed: bool) -> _Operand:
    term, factor = bare(term), 1.0
    for inner, other in either(term, "mul"):
        if number := bare(other).number:
            term, factor = bare(inner), number
    if is_transposed:
        if term.op != "transpose" or tuple(term.attrs["perm"]) != (0, 1, 3, 2):
            raise Mismatch("its keys are not heads")
        term = bare(term.args[0])
    term = _unrepeated(term)
    _, heads, _, size = term.shape if term.shape and len(term.shape) == 4 else [None] * 4
    if not isinstance(heads, int) or not isinstance(size, int):
        raise Mismatch("its keys and values are not a known number of heads")
    return _Operand(term, heads, size, factor, (), None)


def _operand(views: Views, term: Term, is_transposed: bool = False) -> _Operand:
    if not term.is_hidden:
        return _given(term, is_transposed)
    view = views.of(term)
    if (rank := len(view.axes)) < 3:
        raise Mismatch("it has no axis for a batch")
    if is_transposed:
        view = view.transposed([*range(rank - 2), rank - 1, rank - 2])
    heads, factor, _ = views.heads(view)
    front = [factor for axis in view.axes[:-2] for factor in axis]
    if len(places(*view.axes[:-2])) > 1 or places(tuple(front[1:])) or len(view.axes[-2]) > 1:
        raise Mismatch("its heads are not laid out by batch, head and token")
    return _Operand(heads, heads.number, heads.size, factor, view.axes[:-2], view.axes[-2])


def _check_masks(scores: _Scores, q: _Operand) -> None:
    """That each broadcasts to `[B, H, queries, keys]` as it does to what it was applied to."""
    is_grouped = columns_in(q.tokens or ()) > 1  # The heads of a group stand in for tokens.
    for mask, applied in zip(scores.masks, scores.shapes, strict=True):
        shape, whole = mask.term.shape, applied.shape or ()
        is_usual = len(whole) == 4 and whole[1] == columns_in(*q.front)
        if shape is None or len(shape) > 4 or not (is_usual or {*shape[:-2]} <= {1}):
            raise Mismatch("its mask does not go by batch, head, query and key")
        if mask.kind == "added" and mask.term.dtype not in FLOATS:
            raise Mismatch("what it adds to its scores is not a tensor of floats")
        if is_grouped and not {*shape[-3:-1]} <= {1}:
            raise Mismatch("its mask differs among grouped heads")
    if is_grouped and scores.causal:
        raise Mismatch("its mask differs among grouped heads")


def _check_heads(q: _Operand, k: _Operand, v: _Operand) -> None:
    if columns_in(*q.front, q.tokens or ()) != q.number:
        raise Mismatch("it repeats its queries")
    if k.number != v.number or columns_in(*q.front) % k.number or q.size != k.size or v.factor != 1:
        raise Mismatch("the heads of its queries, keys and values do not correspond")
    tokens = tuple(factor for factor in q.tokens or () if not isinstance(factor, int))
    for each in (q, k, v):
        if not isinstance(each.heads, Heads):
            if len(q.front) != 2 or columns_in(q.front[0]) > 1 or places(q.front[1]):
                raise Mismatch("its heads are not laid out by batch, head and token")
            continue
        batches = [[places(axis) for axis in operand.front] for operand in (each, q)]
        if each is not q and (each.tokens != tokens or batches[0] != batches[1]):
            raise Mismatch("it is not self-attention")
        counts = [[*map(columns_in, operand.front)] for operand in (each, q)]
        if sum(count > 1 for count in counts[1]) > 1 and counts[0][:-1] != counts[1][:-1]:
            raise Mismatch("the heads of its queries, keys and values do not correspond")
        for rotary in (change for change in each.heads.changes if isinstance(change, Rotary)):
            orders = places(tokens), places(*q.front, tokens)
            if rotary.cos.leading not in orders or rotary.sin.leading not in orders:
                raise Mismatch("its rotary tables do not go by batch and token")


def attention_at(product: Term, views: Views) -> Attention | None:
    """The attention that ends at a term, if one does. Raises Mismatch for one of another kind.

    It does not ask whether anything else reads the terms on the way.
    """
    if not product.is_hidden or (found := _scores_of(product)) is None:
        return None
    scores, values = found
    if not scores.q.is_hidden:
        raise Mismatch("its queries are not computed from its rows")
    q, v = _operand(views, scores.q), _operand(views, values)
    k = _operand(views, scores.k, product.op == "matmul")
    _check_heads(q, k, v)
    _check_masks(scores, q)
    scale = q.factor * k.factor * (q.size**-0.5 if scores.scale is None else scores.scale)
    if not 1e-30 < abs(scale) < 1e30:
        raise Mismatch(f"its scale is {scale:g}")
    result = View.whole(product, (*q.front, q.tokens or ()), v.size)
    views.known[product] = result.reshaped(product.shape or ())
    assert isinstance(q.heads, Heads)
    return Attention(
        q.heads, k.heads, v.heads, k.number, scale, scores.softcap, scores.causal, scores.masks,
        product, places(q.tokens or ()) == (0,) or places(*q.front) == (1,),
    )  # fmt: skip


def attentions(terms: Sequence[Term], views: Views) -> Iterator[tuple[Term, Attention | Mismatch]]:
    """Each term at which an attention ends, in order, with its match or the reason against one."""
    for term in terms:
        try:
            if attention := attention_at(term, views):
                yield term, attention
        except Mismatch as reason:
            yield term, reason


def joined(attention: Attention, views: Views, *, or_flat: bool = False) -> Term:
    """The result with its heads side by side, as `[B, S, H * D]` or, with `or_flat`, as
    `[B * S, H * D]`. Raises Mismatch without one."""
    term, width = attention.product, views.of(attention.product).elements.size
    for _ in range(LONGEST_CHAIN):
        view = views.of(term)
        is_whole = view.source is attention.product and view.columns() == (0, width, 1)
        is_ordered = all(places(axis) in ((), (place,)) for place, axis in enumerate(view.axes))
        if is_whole and is_ordered and len(view.axes) == 3:
            return term
        if is_whole and or_flat and len(view.axes) == 2 and places(*view.axes) != (1, 0):
            return term
        users = [user for user in term.users if user.op in LAYOUTS or user.is_float_cast]
        if len(users) != 1:
            break
        (term,) = users
    raise Mismatch("its heads are not joined into rows again")
