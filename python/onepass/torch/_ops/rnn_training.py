"""LSTM and GRU layers with a backward pass, on rows that are packed as a PackedSequence's are."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onepass import _core
from onepass.torch._ops import packing, rnn_stack
from onepass.torch._ops.autograd import differentiated, learning


def _in_pytorch(layout: rnn_stack.Layout, sizes: Tensor, x: Tensor, *rest: Any) -> Any:
    """One layer by PyTorch's own operator, in float32. `rest` is h0, c0 and the weights."""
    h0, c0 = (None if state is None else state.float() for state in rest[:2])
    weights = [weight.float() for weight in rest[2:]]
    gates, outputs = rest[3].shape
    leading = layout.directions, int(sizes[0])
    h0 = x.new_zeros(*leading, outputs, dtype=torch.float32) if h0 is None else h0
    options = layout.has_biases, 1, 0.0, True, layout.bidirectional
    if layout.kind == "gru":
        return torch.gru(x.float(), sizes, h0, weights, *options)
    c0 = h0.new_zeros(*leading, gates // 4) if c0 is None else c0
    return torch.lstm(x.float(), sizes, (h0, c0), weights, *options)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: rnn_stack.Layout, sizes: Tensor, x: Tensor, *rest: Any) -> Any:
        h0, c0, *weights = rest
        ctx.layout, ctx.packed = layout, packing.packed(rnn_stack.pack, weights, layout)[0]._packed
        y, h, c, tape = _core.recurrent_forward(ctx.packed, x, sizes, h0, c0)
        ctx.save_for_backward(tape, sizes, x, *rest)
        ctx.set_materialize_grads(False)
        return (y, h) if c is None else (y, h, c)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        tape, sizes, x, h0, c0, *weights = ctx.saved_tensors
        layout, needs = ctx.layout, ctx.needs_input_grad
        is_plain = all(_core.are_plain(each) for each in (x, *gradients) if each is not None)
        if torch.is_grad_enabled() or not is_plain:
            formula = partial(_in_pytorch, layout, sizes)
            return None, None, *differentiated(formula, (x, h0, c0, *weights), gradients)
        kinds = list(zip(*layout.split(weights)[0], strict=True))
        matrices = [
            torch.stack(same) if len(same) > 1 else same[0][None]
            for same in kinds
            if same[0].dim() == 2
        ]
        dx, dh0, dc0, *found, _ = _core.recurrent_backward(
            ctx.packed,
            x,
            sizes,
            tape,
            (*matrices, None),
            (*gradients, None),
            needs[2],
            any(needs[5:]),
        )
        states = dh0 if needs[3] else None, dc0 if needs[4] else None
        if not any(needs[5:]):
            return None, None, dx, *states, *[None] * len(weights)
        dw, dr, dprojection, db, db_hh = found
        biases = (db, db.clone() if db_hh is None else db_hh) if layout.has_biases else ()
        ordered = (dw, dr, *biases, dprojection)[: len(kinds)]
        return None, None, dx, *states, *(g[d] for d in range(layout.directions) for g in ordered)


def run(
    x: Tensor, sizes: Tensor, weights: Any, layout: rnn_stack.Layout, states: Any, dropout: float
) -> tuple[Tensor, ...]:
    """Returns y and the final states, which are float32. Each of `states` may be None."""
    one, count = layout._replace(num_layers=1), layout.num_layers
    parts = [[s] * count if s is None or count == 1 else s.tensor_split(count) for s in states]
    finals = []
    for index, directions in enumerate(layout.split(weights)):
        x = functional.dropout(x, dropout) if index and dropout else x
        h0, c0 = (*(part[index] for part in parts), None)[:2]
        arguments: Any = (x, h0, c0, *(weight for each in directions for weight in each))
        is_native = learning(x, *arguments[3:]) or _core.are_plain(x, *arguments[3:])
        x, *final = (_Layer.apply if is_native else _in_pytorch)(one, sizes, *arguments)
        finals.append(final)
    return x, *(torch.cat(same) if count > 1 else same[0] for same in zip(*finals, strict=True))


def run_padded(
    x: Tensor, lengths: Any, weights: Any, layout: rnn_stack.Layout, states: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The same for `[T, B, I]`, with lengths in any order. A state stays where its length is 0."""
    lengths, order = lengths.long().sort(descending=True, stable=True)
    longest = int(lengths[0]) if len(lengths) else 0
    is_running = torch.arange(longest, device=x.device)[:, None] < lengths
    y = x.new_zeros(*x.shape[:2], layout.directions * states[0].shape[2])
    if longest == 0:
        return y, *states
    steps, ranks = is_running.nonzero(as_tuple=True)
    sizes, places = is_running.sum(1), (steps, order[ranks])
    running = order[: int(sizes[0])]
    rows, *finals = run(x[places], sizes, weights, layout, [s[:, running] for s in states], 0.0)
    pairs = zip(states, finals, strict=True)
    return y.index_put(places, rows.to(y.dtype)), *(s.index_copy(1, running, f) for s, f in pairs)
