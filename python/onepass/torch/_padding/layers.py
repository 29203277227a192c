"""Runs a layer on the real tokens of a batch, for as long as nothing asks for the others."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from onepass.torch._padding.lazy import Lazy, computed
from onepass.torch._padding.packing import Packing
from onepass.torch._padding.pending import Pending
from onepass.torch._padding.recipes import Recipe
from onepass.torch._padding.scope import THREAD, Batch, Scope

OPTION = "_onepass_skips_padding"
"""The attribute that has a layer's `skip_padding`. Pickles hold it."""

Operands = Sequence[Tensor | None]
RealTokens = Callable[[Tensor], Tensor | None]


def _new_packing(mask: Tensor, real_tokens: RealTokens, shape: torch.Size) -> Packing | None:
    is_real = real_tokens(mask)
    if is_real is None or 0 in shape or is_real.all():
        return None
    fits = all(size in (1, other) for size, other in zip(is_real.shape, shape, strict=True))
    return Packing(is_real.expand(shape)) if fits else None


def _packing(
    scope: Scope, mask: Tensor, real_tokens: RealTokens, shape: torch.Size
) -> Packing | None:
    """None for a batch without padding."""
    if id(mask) in scope.unpadded:
        return None
    known = scope.packings.get(id(mask))
    if known and known[1].shape == shape and known[0].is_current():
        return known[1]
    if packing := _new_packing(mask, real_tokens, shape):
        scope.packings[id(mask)] = scope.snapshot(mask), packing
    else:
        scope.unpadded[id(mask)] = mask
    return packing


def _packed(batch: Batch, packing: Packing, rows: Tensor, recipe: Recipe) -> Pending:
    pending = Pending(batch, packing, rows, recipe)
    pending.rows = rows
    return pending


def run_layer(
    layer: nn.Module,
    x: Tensor,
    mask: Tensor | None,
    operands: Operands,
    real_tokens: RealTokens,
    on_rows: Callable[[Tensor, Packing, Operands], Tensor],
    on_all: Callable[[Tensor, Operands], Tensor],
) -> Tensor:
    """A layer's result for x, which is `[B, S, W]` and may be lazy.

    `real_tokens(mask)` gives bool `[B, S]`: tokens whose results do not depend on the others.
    `operands` are all the plain tensors that the layer reads besides x and its weights. `on_rows`
    computes packed tokens, and `on_all` a whole batch. Neither writes its input, and `on_all` may
    be called later, with copies of the operands.
    """
    option, scope = layer.__dict__[OPTION], THREAD.scope
    if mask is None or option is False or (scope is None and option is None):
        return on_all(computed(x), operands)
    if scope is None:
        x = computed(x)
        if (packing := _new_packing(mask, real_tokens, x.shape[:2])) is None:
            return on_all(x, operands)
        return packing.unpack(on_rows(packing.pack(x), packing, operands))
    if (packing := _packing(scope, mask, real_tokens, x.shape[:2])) is None:
        return on_all(computed(x), operands)

    given = x.pending if type(x) is Lazy else None
    if (
        given
        and given.batch.scope is scope
        and given.batch.gives_zeros is bool(option)
        and given.is_batch
        and given.packing.equals(packing)
    ):
        batch, source, rows = given.batch, given.recipe, given.rows
        if source is None:
            return Lazy(Pending(batch, packing, on_all(given.dense(), operands), None))
        if rows is None:
            # Its real tokens may have been changed through a view.
            rows = packing.pack(given.dense())
            source = Recipe(lambda whole, own=rows: packing.replace(whole, own), source)
    else:
        x, batch = computed(x), Batch(scope, layer, gives_zeros=bool(option))
        if batch.is_likely_read() or packing.is_empty:
            return Lazy(Pending(batch, packing, on_all(x, operands), None))
        source, rows = Recipe.of(x), packing.pack(x)

    checked = scope.packings[id(mask)][0]
    copies = [
        None if each is None else (checked if each is mask else scope.snapshot(each)).copy
        for each in operands
    ]
    recipe = Recipe(lambda whole: on_all(whole, copies), source)
    return Lazy(_packed(batch, packing, on_rows(rows, packing, operands), recipe))


def map_rows(
    x: Lazy, function: Callable[[Tensor], Tensor], parameters: Iterable[Tensor] = ()
) -> Tensor:
    """For a function of the last axis whose bits do not depend on the other rows, or their count.

    `parameters` are its float weights.
    """
    given = x.pending
    is_recording = torch.is_grad_enabled()
    guard = given.guard if is_recording else None
    learns = is_recording and any(each.requires_grad for each in (x, *parameters))
    is_by_token = given.is_batch or (given.is_tracked and given.real.stride(-1) == 0)
    if not is_by_token or (learns and guard is None) or torch.is_autocast_enabled("cpu"):
        return function(computed(x))
    recipe = given.recipe and Recipe(function, given.recipe)
    with torch.no_grad():
        if recipe and given.rows is not None:
            result = _packed(given.batch, given.packing, function(given.rows), recipe)
        else:
            values = function(given.dense())
            result = given.derive(values, given.real[..., :1].expand(values.shape), recipe)
    if guard:
        result.add_guard(guard)
    return Lazy(result)
