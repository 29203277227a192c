"""Tells from recordings whether a module is a transformer layer, and which one."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onepass import _core
from onepass.torch._modules.norm_mixins import is_row_norm
from onepass.torch._modules.probe import probing
from onepass.torch._ops.formulas import ACTIVATIONS
from onepass.torch._transformer.recording import Recording, Use, is_linear, record


class Heads(NamedTuple):
    """attention's options, in its order."""

    num_heads: int
    num_kv_heads: int
    scale: float
    causal: bool
    """As PyTorch has it: the first query lines up with the first key."""


class Structure(NamedTuple):
    """Self-attention and an MLP, each with a residual sum and a norm."""

    projections: tuple[Any, ...]
    heads: Heads
    rotary: int | None
    """The place of the argument with cos and sin."""
    output: Any
    gate: Any
    up: Any
    activation: str
    down: Any
    norms: tuple[Any, ...]
    norm_first: bool
    terms: list[int]
    """The places of the masks and biases."""
    cache: int | None
    nones: int | None
    """If the result is a tuple, how many Nones follow the hidden states."""


def additive(term: Tensor) -> Tensor:
    if term.dtype != torch.bool:
        return term
    return term.new_zeros(term.shape, dtype=torch.float32).masked_fill_(~term, -math.inf)


def _agree(a: Any, b: Tensor) -> bool:
    is_alike = type(a) is Tensor and (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_alike and bool((a - b).norm() <= 2e-5 * b.norm())


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]


def _attends(seen: Recording, order: Sequence[Use], heads: Heads, rotary: int | None) -> bool:
    counts = heads.num_heads, heads.num_kv_heads, heads.num_kv_heads
    q, k, v = (use.result.unflatten(2, (n, -1)) for use, n in zip(order, counts, strict=True))
    if rotary is not None:
        if any(table.shape[2] != q.shape[3] or q.shape[3] % 2 for table in seen.rotary[rotary]):
            return False
        q, k = (_rotated(each, *seen.rotary[rotary]) for each in (q, k))
    if seen.cache is not None:
        given_k, given_v, *cached = (each.transpose(1, 2) for each in seen.stored)
        if not (_agree(given_k, k) and _agree(given_v, v)):
            return False
        k, v = (each[:, : q.shape[1]] if heads.causal else each for each in cached)
    terms = [additive(term) for term in seen.terms.values()]
    if any(term.shape[1] not in (1, counts[0]) or term.shape[3] != k.shape[1] for term in terms):
        return False
    y = _core.attention(q, k, v, None, sum(terms) if terms else None, None, *heads, None)
    return _agree(seen.linears[3].given, y.flatten(2))


def _constants(layer: nn.Module, kind: Any) -> list[Any]:
    found = (value for module in layer.modules() for value in vars(module).values())
    return list(dict.fromkeys(v for v in found if type(v) is kind and 0 < v < 1 << 31))


def _guesses(layer: nn.Module, seen: Recording) -> Iterator[tuple[Any, Heads, int | None]]:
    """The layer's own numbers come first, as one of them is likely its head size."""
    for q, k, v in itertools.permutations(seen.linears[:3]):
        widths = [use.result.shape[2] for use in (q, k, v)]
        sizes = dict.fromkeys([*_constants(layer, int), *range(1, widths[1] + 1)])
        for size in sizes if widths[0] % widths[1] == 0 else ():
            if widths[1] % size or widths[2] % (widths[1] // size):
                continue
            scales = dict.fromkeys([size**-0.5, 1.0, *_constants(layer, float)])
            for scale, causal, rotary in itertools.product(
                scales, (False, True), (*seen.rotary, None)
            ):
                yield (q, k, v), Heads(widths[0] // size, widths[1] // size, scale, causal), rotary


def _mlp(seen: Recording) -> tuple[Any, Any, str] | None:
    """The gate, the layer that it multiplies, and the activation."""
    *first, down = seen.linears[4:]
    for activated, *other in itertools.permutations(first):
        for name, function in ACTIVATIONS.items():
            if name and all(use.result.shape == down.given.shape for use in first):
                factor = other[0].result if other else 1
                if _agree(down.given, function(activated.result) * factor):
                    gate, up = (
                        (activated.module, other[0].module) if other else (None, activated.module)
                    )
                    return gate, up, name
    return None


def _norm_first(seen: Recording, y: Any) -> bool | None:
    """None unless the norms and the residual sums are in one of the two usual orders."""
    (first, second), output, down = seen.norms, seen.linears[3], seen.linears[-1]
    if not seen.x.shape == output.result.shape == down.result.shape == first.result.shape:
        return None
    total = seen.x + output.result

    def holds(rows: Tensor, hidden: Tensor, *pairs: tuple[Any, Tensor]) -> bool:
        readers = [(use.given, rows) for use in seen.linears[:3]]
        readers += [(use.given, hidden) for use in seen.linears[4:-1]]
        return all(_agree(*pair) for pair in (*readers, *pairs))

    before = (first.given, seen.x), (second.given, total), (y, total + down.result)
    after = (first.given, total), (second.given, first.result + down.result), (y, second.result)
    if holds(first.result, second.result, *before):
        return True
    return False if holds(seen.x, first.result, *after) else None


def _structure(seen: Recording, guesses: Iterable[Any]) -> Structure | None:
    if len(seen.linears) not in (6, 7) or len(seen.norms) != 2:
        return None
    y, *rest = seen.result if type(seen.result) is tuple and seen.result else (seen.result,)
    norm_first, mlp = _norm_first(seen, y), _mlp(seen)
    if norm_first is None or mlp is None or any(each is not None for each in rest):
        return None
    for order, heads, rotary in guesses:
        if _attends(seen, order, heads, rotary):
            return Structure(
                tuple(use.module for use in order), heads, rotary, seen.linears[3].module, *mlp,
                seen.linears[-1].module, tuple(use.module for use in seen.norms), norm_first,
                list(seen.terms), seen.cache, len(rest) if type(seen.result) is tuple else None,
            )  # fmt: skip
    return None


def could_be_a_layer(module: nn.Module) -> bool:
    members = list(itertools.islice(module.modules(), 64))
    return sum(map(is_linear, members)) in (6, 7) and sum(map(is_row_norm, members)) == 2


def recognize(
    layer: nn.Module, values: Sequence[Any], names: Sequence[str]
) -> tuple[Structure, Recording] | None:
    """What the layer computes, given arguments of these kinds, if it is a transformer layer."""
    with probing() as random, torch.inference_mode(False):

        def recorded(change: Callable[[Tensor], Tensor]) -> Recording | None:
            return record(layer, values, names, lambda shape: change(random(shape)))

        seen = recorded(lambda x: x)
        found = None if seen is None else _structure(seen, _guesses(layer, seen))
        if seen is None or found is None:
            return None
        # Large values show a cap on the scores, or on the activation.
        large = recorded(lambda x: x * 300)
        if large is None:
            return None
        uses = {use.module: use for use in large.linears}
        order = [uses.get(module) for module in found.projections]
        again = _structure(large, [(order, found.heads, found.rotary)] if all(order) else [])
        # There the activations look alike.
        if again is None or again._replace(activation=found.activation) != found:
            return None
        # Some layers clamp in float16 alone.
        dtype = values[0].dtype
        if dtype != torch.float32 and recorded(lambda x: x.to(dtype)) is None:
            return None
        return found, seen
