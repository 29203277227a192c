"""Runs a recognized layer: in one native call if it is all int8, and else module by module."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from onepass import _core
from onepass._linear import QuantizedLinearGroup, QuantizedMLP
from onepass.torch._modules.norm_mixins import row_norm_of
from onepass.torch._ops.formulas import ACTIVATIONS
from onepass.torch._transformer.padding import Padded, packing_of, unpacked
from onepass.torch._transformer.recording import is_int8
from onepass.torch._transformer.structure import Structure, additive

_are_plain = _core.are_plain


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

    def __init__(
        self, structure: Structure, update: Any, values: Sequence[Any], skips_padding: bool
    ) -> None:
        self._structure = s = structure
        self._update, self.native = update, _native(structure)
        self._norms = [
            norm._parameters.get(name) for norm in s.norms for name in ("weight", "bias")
        ]
        is_encoder = s.rotary is None and s.cache is None
        self.is_able = is_encoder or self.native is not None
        masks = [place for place in s.terms if values[place].shape[1] == 1]
        self._mask = (
            masks[0] if skips_padding and masks and is_encoder and not s.heads.causal else None
        )
        self._biases = [place for place in s.terms if place != self._mask]

    def __call__(self, values: Sequence[Any], hands_on: bool) -> Any:
        """None if it cannot take these tensors. With `hands_on` the result may stay packed."""
        s, x = self._structure, values[0]
        packing, rows = None, None
        if type(x) is Padded and self._mask is not None and x.packing.mask is values[self._mask]:
            packing, rows = x.packing, x.rows
        x = unpacked(x) if rows is None else rows
        tables = (None, None) if s.rotary is None else values[s.rotary]
        if not _are_plain(x, *self._norms, *tables):
            return None
        if not all(type(values[place]) is Tensor and values[place].is_cpu for place in s.terms):
            return None
        if packing is None and self._mask is not None and x.numel() > 0:
            packing = packing_of(values[self._mask], x)
        terms = s.terms if packing is None else self._biases
        bias = reduce(torch.add, [additive(values[place]) for place in terms]) if terms else None
        if s.cache is not None:
            y = self._with_cache(x, bias, tables, values[s.cache], self._update(values))
        elif packing is None:
            y = self._whole(x, None, bias, None, tables)
        else:
            x = packing.pack(x) if rows is None else x
            y = self._whole(
                x, packing.lengths, bias, None if bias is None else packing.positions, tables
            )
            y = Padded(y, packing) if hands_on else packing.unpack(y)
        return y if s.nones is None else (y, *[None] * s.nones)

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
