"""`forward` for LSTM, GRU and their cells, in float and as `torch.ao` quantized them."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence

from onepass._core import are_plain
from onepass.torch._modules.mixin import Fused, is_exporting, is_fused, stock_forward, weight_of
from onepass.torch._ops import layer_operators, rnn_stack, rnn_training
from onepass.torch._ops.autograd import learning
from onepass.torch._ops.packing import packed
from onepass.torch._padding import computed

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def allow_tracing() -> None:
    """Without this, torch.compile stops at every subclass of LSTM and GRU."""
    # Assigning to the option would set it for this thread alone.
    config: Any = torch._dynamo.config
    config._config["allow_rnn"].default = True


def _can_trace(tensors: Sequence[Any]) -> bool:
    """are_plain for a compiler. An exported program keeps the operator, which has a gradient."""
    x = tensors[0]
    if torch.onnx.is_in_onnx_export():
        return False
    if not all(t is None or (isinstance(t, Tensor) and t.device.type == "cpu") for t in tensors):
        return False
    learns = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    same = all(t is None or t.dtype == x.dtype for t in tensors)
    return x.dtype in _FLOATS and same and (not learns or is_exporting())


class _Recurrent(Fused):
    """What layers and cells share. `cell` is "lstm" or "gru"."""

    cell: str
    quantize: str | None = None

    @classmethod
    def _on_unpickling(cls) -> None:
        allow_tracing()

    def _given_states(self, hx: Any) -> list[Any] | None:
        if self.cell == "gru":
            return [hx]
        if hx is None:
            return [None, None]
        return list(hx) if isinstance(hx, tuple | list) and len(hx) == 2 else None

    def _takes(self: Any, x: Any, states: Any, weights: Sequence[Tensor]) -> bool:
        if states is None or x is None or torch.is_autocast_enabled("cpu"):
            return False
        if is_compiling():
            return len(weights) > 0 and _can_trace([x, *states, *weights])
        if are_plain(x, *states, *weights):
            return len(weights) > 0 or x.dtype == torch.float32
        return bool(self._learns(x, states, weights))

    def _learns(self, x: Any, states: Any, weights: Sequence[Tensor]) -> bool:
        if self.quantize or not torch.is_grad_enabled():
            return False
        return learning(x, *states, *weights) and x.numel() > 0

    def _train(self: Any, rows: Tensor, sizes: Tensor, states: Any, weights: Any) -> Any:
        dropout = self.__dict__.get("dropout", 0.0) * self.training
        results = rnn_training.run(rows, sizes, weights, self._layout(), states, dropout)
        return [result.to(rows.dtype) for result in results]

    def _has_shapes(self: Any, x: Tensor, states: Any, *leading: int) -> bool:
        """Whether a call is well formed. One that is not gets the stock code's own error."""
        h, c = states[0], states[1] if len(states) > 1 else None
        outputs = self.__dict__.get("proj_size") or self.hidden_size
        return bool(
            x.shape[-1] == self.input_size
            and (h is None or h.shape == (*leading, outputs))
            and (c is None or c.shape == (*leading, self.hidden_size))
        )

    def _layers(self: Any, weights: Sequence[Tensor]) -> Any:
        return packed(rnn_stack.pack, weights, self._layout())

    def _run(self: Any, x: Tensor, lengths: Any, states: Any, weights: Any) -> Any:
        """Returns y and the final states, in x's type."""
        if is_compiling():
            _, layers, has_biases, bidirectional, quantize = self._layout()
            registered = layer_operators.lstm if self.cell == "lstm" else layer_operators.gru
            options = layers, has_biases, bidirectional, False, quantize
            results = registered(x, weights, *options, lengths, *states)
        elif self._learns(x, states, weights):
            sizes = torch.full(x.shape[:1], x.shape[1], device="cpu")
            y, *final = self._train(x.flatten(0, 1), sizes, states, weights)
            return y.unflatten(0, x.shape[:2]), *final
        else:
            results = rnn_stack.run(self._layers(weights), x, lengths, states, False)
        return results if x.dtype == torch.float32 else [result.to(x.dtype) for result in results]

    def _as_hx(self, states: Sequence[Tensor]) -> Any:
        return tuple(states) if self.cell == "lstm" else states[0]


class _Layers(_Recurrent):
    def _layout(self: Any) -> rnn_stack.Layout:
        return rnn_stack.Layout(
            self.cell, self.num_layers, self.bias, self.bidirectional, self.quantize
        )

    def _weights(self: Any) -> list[Tensor]:
        return [weight_of(self, name) for name in self._flat_weights_names]

    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        if not is_fused(self):
            return stock_forward(self)(input, hx)
        input = computed(input)
        states, weights = self._given_states(hx), self._weights()
        if is_compiling():
            if isinstance(input, Tensor) and self._fits(input, states, weights):
                return self._dense(input, states, weights)
            return self._outside_graph(input, hx)
        if isinstance(input, PackedSequence):
            if self._fits(input.data, states, weights, input.batch_sizes):
                return self._ragged(input, states, weights)
        elif self._fits(input, states, weights):
            return self._dense(input, states, weights)
        return stock_forward(self)(input, hx)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _outside_graph(self: Any, input: Any, hx: Any) -> Any:
        return (stock_forward(self) if is_compiling() else partial(_Layers.forward, self))(
            input, hx
        )

    def _fits(self: Any, x: Any, states: Any, weights: Any, batch_sizes: Any = None) -> bool:
        if not self._takes(x, states, weights):
            return False
        drops = self.training and self.dropout > 0 and self.num_layers > 1
        if drops and not self._learns(x, states, weights):
            return False
        count, shape = self.num_layers * (2 if self.bidirectional else 1), x.shape
        if len(shape) == 3 and batch_sizes is None:
            steps, *batch = (shape[1], shape[0]) if self.batch_first else shape[:2]
        elif len(shape) == 2:
            steps, batch = shape[0], [] if batch_sizes is None else [int(batch_sizes[0])]
        else:
            return False
        return bool(steps > 0 and self._has_shapes(x, states, count, *batch))

    def _dense(self: Any, x: Tensor, states: Any, weights: Any) -> Any:
        if x.dim() == 2:
            states = [None if state is None else state.unsqueeze(1) for state in states]
            y, *final = self._run(x[:, None], None, states, weights)
            return y[:, 0], self._as_hx([state[:, 0] for state in final])
        # In memory the stock result has its steps first, whatever the order of its axes.
        y, *final = self._run(x.transpose(0, 1) if self.batch_first else x, None, states, weights)
        return y.transpose(0, 1) if self.batch_first else y, self._as_hx(final)

    def _ragged(self: Any, sequences: PackedSequence, states: Any, weights: Any) -> Any:
        data, sizes, order, inverse = sequences
        if order is not None:
            states = [None if state is None else state.index_select(1, order) for state in states]
        run = self._train if self._learns(data, states, weights) else self._run_packed
        y, *final = run(data, sizes, states, weights)
        if inverse is not None:
            final = [state.index_select(1, inverse) for state in final]
        return PackedSequence(y, sizes, order, inverse), self._as_hx(final)

    def _run_packed(self: Any, data: Tensor, sizes: Tensor, states: Any, weights: Any) -> Any:
        is_running = torch.arange(int(sizes[0]), device="cpu") < sizes[:, None]
        rows = is_running.flatten().nonzero()[:, 0]
        # The padding is never read, so it is never filled.
        padded = data.new_empty(is_running.numel(), *data.shape[1:]).index_copy_(0, rows, data)
        x = padded.unflatten(0, is_running.shape)
        y, *final = self._run(x, is_running.sum(0), states, weights)
        return y.flatten(0, 1).index_select(0, rows), *final


class _Cell(_Recurrent):
    def _layout(self: Any) -> rnn_stack.Layout:
        return rnn_stack.Layout(self.cell, 1, self.bias, False, self.quantize)

    def _weights(self: Any) -> list[Tensor]:
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        return [weight_of(self, name) for name in names[: 4 if self.bias else 2]]

    def forward(self: Any, input: Tensor, hx: Any = None) -> Any:
        if is_fused(self):
            states, weights = self._given_states(hx), self._weights()
            if (
                self._takes(input, states, weights)
                and input.dim() in (1, 2)
                and self._has_shapes(input, states, *input.shape[:-1])
            ):
                return self._step(input, states, weights)
        return stock_forward(self)(input, hx)

    def _step(self: Any, x: Tensor, states: Any, weights: Any) -> Any:
        front = (None,) * (3 - x.dim())
        initial = [None if state is None else state[front] for state in states]
        _, *final = self._run(x[front], None, initial, weights)
        if is_compiling():
            return self._as_hx([state[(0,) * len(front)] for state in final])
        if final[0].requires_grad:
            return self._as_hx([state[(0,) * len(front)].clone() for state in final])
        # The stock states are no views, and `detach_` refuses one.
        for state in final * len(front):
            state.squeeze_(0)
        if self.cell == "gru" and states[0] is not None and not states[0].is_contiguous():
            return torch.empty_like(states[0]).copy_(final[0])
        return self._as_hx(final)


class LSTM(_Layers):
    kind = cell = "lstm"
    does = "LSTM"


class GRU(_Layers):
    kind = cell = "gru"
    does = "GRU"


class LSTMCell(_Cell):
    kind, cell, does = "lstm_cell", "lstm", "LSTM"


class GRUCell(_Cell):
    kind, cell, does = "gru_cell", "gru", "GRU"


_converted: weakref.WeakKeyDictionary[Any, tuple[list[Any], Any]] = weakref.WeakKeyDictionary()


class _Converted:
    """For a dynamically quantized module, whose weights are opaque objects and not tensors."""

    quantize: str | None = "int8"

    def _weights(self) -> list[Tensor]:
        return []

    def _layers(self: Any, _: object) -> Any:
        if isinstance(self, _Cell):
            sources = [self._packed_weight_ih, self._packed_weight_hh]  # type: ignore[attr-defined]
        else:
            sources = [holder.param for holder in self._all_weight_values]
        entry = _converted.get(self)
        if entry is None or any(a is not b for a, b in zip(entry[0], sources, strict=True)):
            flat, biases = [], self.get_bias()
            for name, weight in self.get_weight().items():
                flat.append(weight.dequantize())
                if self.bias and name.startswith("weight_hh"):
                    last = name.replace("weight", "bias")
                    flat += [biases[last.replace("hh", "ih")].detach(), biases[last].detach()]
            entry = _converted[self] = sources, rnn_stack.pack(flat, self._layout())
        return entry[1]


class ConvertedLSTM(_Converted, LSTM):
    kind = "converted_lstm"


class ConvertedGRU(_Converted, GRU):
    kind = "converted_gru"


class ConvertedLSTMCell(_Converted, LSTMCell):
    kind = "converted_lstm_cell"


class ConvertedGRUCell(_Converted, GRUCell):
    kind = "converted_gru_cell"
