"""What the code of a compiled trace calls to run a layer with int8 caches."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from onepass import _core
from onepass._attention import real_tokens
from onepass._patterns.attention import HIDING
from onepass.torch._cache import passes
from onepass.torch._cache.queue import Queue
from onepass.torch._padding import OPTION, THREAD, Lazy, Packing, computed, run_layer

if TYPE_CHECKING:
    from onepass.torch._cache.layers import Int8Layer

_MOST_QUEUED_ROWS = 64
"""Beyond this Python's share is small, and every layer's result would be kept for nothing."""


def _on_real_tokens(
    block: nn.Module,
    program: object,
    x: Tensor,
    mask: Tensor,
    weights: list[Tensor],
    operands: list[Tensor],
    caches: list[_core.KeyValueCache],
) -> Tensor:
    tokens = x.shape[1]
    before: list[_core.KeyValueCache] = []

    def on_rows(rows: Tensor, packing: Packing, given: Sequence[Tensor | None]) -> Tensor:
        before.extend(cache.copy() for cache in caches)
        packed = packing.lengths, packing.positions, caches, tokens
        return _core.run_program(program, (rows,), [*weights, *given], *packed)[0]  # type: ignore[no-any-return]

    def on_all(whole: Tensor, given: Sequence[Tensor | None]) -> Tensor:
        """Padding that is asked for later is computed over copies of the caches as they were."""
        own = [cache.copy() for cache in before] or caches
        return _core.run_program(program, (whole,), [*weights, *given], None, None, own)[0]  # type: ignore[no-any-return]

    def real(mask: Tensor) -> Tensor | None:
        return real_tokens(mask[..., -tokens:]) if mask.dim() else None

    return run_layer(block, x, mask, operands, real, on_rows, on_all)


def with_caches(
    block: nn.Module,
    program: object,
    x: Tensor,
    mask: Tensor | None,
    weights: list[Tensor],
    operands: list[Tensor],
    layers: Sequence["Int8Layer"],
    written: Sequence["Int8Layer"],
) -> Tensor:
    """Runs a whole layer, now or when its result is needed. `mask` is its self-attention's."""
    current, scope, (batch, tokens, _) = passes.THREAD.current, THREAD.scope, x.shape
    caches = [layer.native for layer in layers]
    may_skip = tokens > 1 and mask is not None and block.__dict__.get(OPTION, False) is not False
    queue = None
    if current and scope and batch * tokens <= _MOST_QUEUED_ROWS and not may_skip:
        queue = current.queue
        if queue is None or type(x) is not Lazy or x.pending is not queue.last:
            current.run_queue()
            queue = current.queue = Queue(scope, computed(x))
        y = queue.add(program, weights + [scope.snapshot(each).copy for each in operands], caches)
    else:
        if current:
            current.run_queue()
        if may_skip and mask is not None:
            y = _on_real_tokens(block, program, x, mask, weights, operands, caches)
        else:
            (y,) = _core.run_program(
                program, (computed(x),), weights + operands, None, None, caches
            )
    for layer in written:
        layer.queue = queue
        if layer.note_written(tokens):
            current.written.append(layer) if current else layer.keep()
    return y


def _seen_keys(mask: Tensor, shape: torch.Size) -> Tensor | None:
    """Bool `[B, T]`, or None if there is no padding. A query that sees no key may need all."""
    is_seen = mask if mask.dtype == torch.bool else ~(mask <= HIDING)
    is_seen = is_seen.expand(torch.broadcast_shapes(is_seen.shape, (shape[0], 1, 1, shape[1])))
    is_seen = (is_seen | ~is_seen.any(-1, keepdim=True)).any(2).any(1)
    return None if is_seen.all() else is_seen


def write_source(
    block: nn.Module,
    program: object,
    source: Tensor,
    mask: Tensor | None,
    weights: list[Tensor],
    layer: "Int8Layer",
) -> None:
    """Projects an encoder's result into an empty layer, once for the beams that share it."""
    batch, tokens, _ = source.shape
    is_seen = None if mask is None else _seen_keys(mask, source.shape[:2])
    skips = is_seen is not None and block.__dict__.get(OPTION, False) is not False
    if is_seen is None:
        is_seen = torch.ones(batch, tokens, dtype=torch.bool, device="cpu")
    source = computed(source.masked_fill(~is_seen[..., None], 0) if skips else source).detach()
    firsts, owners = [0], [0]
    for row, pair in enumerate(itertools.pairwise(zip(is_seen, source, strict=True)), 1):
        if not all(map(_core.have_same_bits, *pair)):
            firsts.append(row)
        owners.append(len(firsts) - 1)
    if len(firsts) < batch:
        source, is_seen = source[firsts], is_seen[firsts]
    native = layer.native.copy()
    native.select(firsts)
    rows, packed = source, (None, None)
    if skips:
        packing = Packing(is_seen)
        rows, packed = packing.pack(source), (packing.lengths, packing.positions)  # type: ignore[assignment]
    operands = [*weights, is_seen[:, None, None]]
    _core.run_program(program, (rows,), operands, *packed, [native], tokens)
    native.select(owners)
    layer.native, layer.cumulative_length = native, native.length


HELPERS = {"with_caches": with_caches, "write_source": write_source}
