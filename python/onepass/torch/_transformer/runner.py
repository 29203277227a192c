"""Runs a recognized layer: in one native call if it is all int8, and else module by module."""

from collections.abc import Sequence
from functools import reduce
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from onepass import _core
from onepass._linear import QuantizedLinearGroup, QuantizedMLP
from onepass.torch._modules.norm_mixins import row_norm_of
from onepass.torch._ops.formulas import ACTIVATIONS
from onepass.torch._padding import Lazy, Packing, computed, run_layer
from onepass.torch._transformer.recording import is_int8
from onepass.torch._transformer.structure import Structure, additive

_are_plain = _core.are_plain
_HIDDEN = -9984.0
"""A float mask hides a key with this or less. It is -10000, as bfloat16 rounds that."""


def _real_tokens(mask: Tensor) -> Tensor | None:
    """None unless all that a `[B, 1, S, S]` mask does is to hide some keys from every query."""
    if mask.shape[2] not in (1, mask.shape[3]) or mask.numel() == 0:
        return None
    if mask.stride(2) != 0 and not torch.equal(mask, mask[:, :, :1].expand_as(mask)):
        return None
    first = mask[:, 0, 0]
    if mask.dtype == torch.bool:
        return first
    return first == 0 if ((first == 0) | (first <= _HIDDEN)).all() else None


def _bias(terms: Sequence[Tensor]) -> Tensor | None:
    return reduce(torch.add, map(additive, terms)) if terms else None


def _native(s: Structure) -> Any:
    """None unless every layer is int8, and those that read the same rows quantize them alike."""
    readers = s.projections, (s.up, s.gate or s.up)
    if not all(is_int8(m) and m._is_intact() for m in (*sum(readers, ()), s.output, s.down)):
        return None
    for first, *others in readers:
        if not all(
            torch.equal(first._onepass.smooth_scale, m._onepass.smooth_scale) for m in others
        ):
            return None
    up, down, output, gate = (m and m._onepass.layer for m in (s.up, s.down, s.output, s.gate))
    group = QuantizedLinearGroup(module._onepass.layer for module in s.projections)
    mlp = QuantizedMLP(up, down, activation=s.activation, gate=gate)
    parts = group._packed, output._packed, mlp._packed
    return _core.pack_transformer_layer(
        *parts, s.heads, s.norm_first, list(map(row_norm_of, s.norms))
    )


class Runner:
    """It holds while nothing in the layer is set."""

    def __init__(self, structure: Structure, update: Any, values: Sequence[Any]) -> None:
        self._structure = s = structure
        self._update, self.native = update, _native(structure)
        self._norms = [
            norm._parameters.get(name) for norm in s.norms for name in ("weight", "bias")
        ]
        is_encoder = s.rotary is None and s.cache is None
        self.is_able = is_encoder or self.native is not None
        masks = [place for place in s.terms if values[place].shape[1] == 1]
        self._mask = masks[0] if masks and is_encoder and not s.heads.causal else None
        self._are_biases = [place != self._mask for place in s.terms]

    def __call__(self, layer: nn.Module, values: Sequence[Any]) -> Any:
        """None if it cannot take these tensors."""
        s, x = self._structure, values[0]
        tables = (None, None) if s.rotary is None else values[s.rotary]
        like_x = torch.empty(0, dtype=x.dtype, device="cpu") if type(x) is Lazy else x
        if not _are_plain(like_x, *self._norms, *tables):
            return None
        terms = [values[place] for place in s.terms]
        if not all(type(term) is Tensor and term.is_cpu for term in terms):
            return None
        if s.cache is not None:
            rest = self._update(values)
            y = self._with_cache(computed(x), _bias(terms), tables, values[s.cache], rest)
        elif self._mask is None:
            y = self._whole(computed(x), None, _bias(terms), None, tables)
        else:
            mask = values[self._mask]
            y = run_layer(layer, x, mask, terms, _real_tokens, self._on_rows, self._on_all)
        return y if s.nones is None else (y, *[None] * s.nones)

    def _on_rows(self, rows: Tensor, packing: Packing, terms: Any) -> Any:
        bias = _bias(list(compress(terms, self._are_biases)))
        positions = None if bias is None else packing.positions
        return self._whole(rows, packing.lengths, bias, positions, (None, None))

    def _on_all(self, x: Tensor, terms: Any) -> Any:
        return self._whole(x, None, _bias(terms), None, (None, None))

    def _with_cache(self, x: Tensor, bias: Any, tables: Any, cache: Any, rest: Any) -> Any:
        q, k, v = _core.transformer_project(self.native, x, self._norms, *tables)
        k, v = cache.update(k, v, *rest[0], **rest[1])
        if self._structure.heads.causal and k.shape[2] > x.shape[1]:
            k, v = k[:, :, : x.shape[1]], v[:, :, : x.shape[1]]
        return _core.transformer_finish(self.native, x, self._norms, q, k, v, bias)

    def _whole(self, x: Tensor, lengths: Any, bias: Any, positions: Any, tables: Any) -> Any:
        if self.native is not None:
            return _core.transformer_layer(
                self.native, x, self._norms, lengths, bias, positions, *tables
            )
        s = self._structure
        first, second = s.norms
        rows = first(x) if s.norm_first else x
        q, k, v = (projection(rows) for projection in s.projections)
        x = s.output(_core.attention(q, k, v, lengths, bias, positions, *s.heads, None)).add_(x)
        del q, k, v
        rows = second(x) if s.norm_first else first(x)
        hidden = ACTIVATIONS[s.activation]((s.gate or s.up)(rows))
        y = s.down(hidden.mul_(s.up(rows)) if s.gate else hidden)
        return y.add_(x) if s.norm_first else second(y.add_(rows))
