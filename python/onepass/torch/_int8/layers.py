"""The mixins of the modules whose weights are quantized."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from onepass import _core
from onepass.torch._int8 import convolutions, experts, operators
from onepass.torch._int8.module import FLOATS, Int8
from onepass.torch._int8.stand_in import learners
from onepass.torch._int8.weights import LinearLayout, RecurrentLayout
from onepass.torch._modules import recurrent_mixins
from onepass.torch._modules.mixin import is_exporting, stock_forward
from onepass.torch._ops import layer_operators, rnn_stack
from onepass.torch._padding import Lazy, computed, map_rows


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant(module: Any, name: str) -> Any:
    with torch.utils._python_dispatch._disable_current_modes():
        array = module._onepass.layer.int8_weights().get(name)
    return None if array is None else torch.from_numpy(array)


def _untraced_floats(*shown: Any) -> list[Tensor | None]:
    """TorchScript's tracer stays on inside a convolution, where it would meet the dequantizing."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return [None if each is None else each.floats() for each in shown]
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


class Linear(Int8):
    kind = "int8_linear"
    does = "QuantizedLinear"

    def _int8_layout(self: Any) -> LinearLayout:
        has_bias = self._parameters.get("bias") is not None
        return LinearLayout(
            self.out_features, self.in_features, has_bias, False, self._onepass_int4
        )

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        x, *others = (*args, *named.values()) or (None,)
        if others or not isinstance(x, Tensor) or self._runs_stock(x):
            return stock_forward(self)(*args, **named)
        if torch.is_grad_enabled() and not is_compiling() and (weights := learners(self)):
            return operators.without_gradient(partial(Linear.forward, self, x), [x, *weights])
        if type(x) is Lazy:
            return map_rows(x, partial(Linear.forward, self))
        is_autocast = torch.is_autocast_enabled("cpu")
        if is_compiling() or is_autocast or not _core.are_plain(x):
            return self._dispatched(x, torch.get_autocast_dtype("cpu") if is_autocast else x.dtype)
        return _core.quantized_linear(self._onepass.layer._packed, x, None, None, None, None, None)

    def _dispatched(self: Any, x: Tensor, dtype: torch.dtype) -> Any:
        if torch.onnx.is_in_onnx_export():
            raise RuntimeError(
                "onepass: an int8 layer cannot be exported to ONNX. Export the float model, "
                "and run `onepass quantize` on the file."
            )
        if is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            # The program may be saved, so it gets the weights in their portable form.
            names = "weight", "weight_scale", "smooth_scale", "bias"
            return layer_operators.int8_linear(x, *[_constant(self, n) for n in names], dtype)
        if x.is_nested:
            rows = [self._dispatched(sequence, dtype) for sequence in x.unbind()]
            return torch.nested.as_nested_tensor(rows, layout=x.layout)
        if not is_compiling() and torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
            raise RuntimeError(operators.NO_GRADIENT)
        outputs = self._int8_layout().outputs
        return operators.linear(x, *self._onepass_data, outputs, 0, outputs, dtype)


class Conv1D(Linear):
    """Transformers' linear layer, whose weight is transposed."""

    kind = "int8_conv1d"

    def _int8_layout(self: Any) -> LinearLayout:
        has_bias = self._parameters.get("bias") is not None
        return LinearLayout(
            self.nf, self._parameters["weight"].shape[0], has_bias, True, self._onepass_int4
        )


class Convolution(Int8):
    """An `nn.Conv1d` or `nn.Conv2d`. Its stock code still works, on dequantized weights."""

    kind = "int8_convolution"
    does = "QuantizedLinear, over its windows"

    def _int8_layout(self: Any) -> LinearLayout:
        shape, has_bias = self._parameters["weight"].size(), self._parameters["bias"] is not None
        return LinearLayout(shape[0], shape[1:].numel(), has_bias, False, kernel=tuple(shape[2:]))

    def forward(self: Any, input: Any) -> Any:
        return self._convolve(input, None)

    def _takes(self: Any, x: Any) -> bool:
        """The stock code gets the rest, and raises its own errors."""
        if not isinstance(x, Tensor) or self._runs_stock(x) or x.dim() != self.weight.dim():
            return False
        is_traced = is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        is_usual = self.groups == 1 and self.padding_mode == "zeros"
        is_alike = x.dtype == self.weight.dtype and x.is_cpu and not x.is_nested
        return is_usual and is_alike and not (is_traced or torch.is_autocast_enabled("cpu"))

    def _activates(self: Any, x: Any) -> bool:
        """Whether `_convolve` can take an activation."""
        return not is_compiling() and self._takes(x) and _core.are_plain(x)

    def _convolve(self: Any, x: Any, activation: str | None) -> Any:
        if torch.is_grad_enabled() and not is_compiling() and (weights := learners(self)):
            return operators.without_gradient(partial(self._convolve, x, activation), [x, *weights])
        x = computed(x)
        if isinstance(x, Tensor) and x.dim() == len(self.kernel_size) + 1:
            return self._convolve(x[None], activation)[0]
        if not is_compiling() and torch._C._get_tracing_state() and not self._runs_stock(x):
            return self._conv_forward(x, *_untraced_floats(self.weight, self.bias))
        if not self._takes(x):
            return stock_forward(self)(x)
        geometry = convolutions.geometry_of(self)
        is_last = x.dim() == 4 and x.stride(1) == 1 and x.shape[1] > 1 and not x.is_contiguous()
        if is_compiling() or not _core.are_plain(x):
            y = operators.convolution(x, *self._onepass_data, len(self.weight), *geometry)
        elif is_last and geometry.kernel == (1, 1) and not any(geometry.pads):
            rows = x[..., :: geometry.strides[0], :: geometry.strides[1]].movedim(1, -1)
            y = self._onepass.layer(rows, activation=activation).movedim(-1, 1)
        else:
            y = _core.quantized_convolution(self._onepass.layer._packed, x, *geometry, activation)
        return y.contiguous(memory_format=torch.channels_last) if is_last else y


class Table(Int8):
    """An `nn.Embedding`. Its own code runs, and looks up the rows of its int8 weight."""

    kind = "int8_table"
    does = "an int8 table"

    def _int8_layout(self: Any) -> LinearLayout:
        rows, width = self._parameters["weight"].size()
        return LinearLayout(rows, width, False, False, self._onepass_int4)

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        if isinstance(first := next(iter((*args, *named.values())), None), Tensor):
            self._runs_stock(first)  # It raises if there are no weights yet.
        return stock_forward(self)(*args, **named)


class MultiheadAttention(Int8):
    """Its joined Q, K and V weight. The stock code multiplies by the stand-in, or by its thirds."""

    kind = "int8_multihead_attention"
    does = "QuantizedLinear, for Q, K and V"

    def _int8_layout(self: Any) -> LinearLayout:
        has_bias = self._parameters.get("in_proj_bias") is not None
        return LinearLayout(3 * self.embed_dim, self.embed_dim, has_bias, False, prefix="in_proj_")

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        if isinstance(query := args[0] if args else named.get("query"), Tensor):
            self._runs_stock(query)  # It raises if there are no weights yet.
        return stock_forward(self)(*args, **named)


class Experts(Int8):
    """`_onepass_gate` holds its `act_fn`, and the name of that activation."""

    kind = "int8_experts"
    does = "a gated MLP for each expert"

    def _int8_layout(self: Any) -> experts.ExpertsLayout:
        count, width, hidden = self._parameters[experts.DOWN].size()
        activation = self._onepass_gate[1]
        return experts.ExpertsLayout(count, width, hidden, activation, self._onepass_int4)

    def _is_as_it_was(self: Any) -> bool:
        function = self.act_fn
        is_hooked = any(getattr(function, f"_forward{k}_hooks", None) for k in ("", "_pre"))
        return function is self._onepass_gate[0] and not is_hooked and experts.is_usual(self)

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        given = dict(zip(experts.ARGUMENTS, args, strict=False)) | named
        x, *routing = (computed(given.get(name)) for name in experts.ARGUMENTS)
        is_plain = len(args) + len(named) == 3 and all(isinstance(t, Tensor) for t in (x, *routing))
        if not is_plain or self._runs_stock(x) or is_exporting() or not self._is_as_it_was():
            return stock_forward(self)(*args, **named)
        run = partial(operators.experts, x, *routing, self._onepass_data)
        if torch.is_grad_enabled() and not is_compiling() and (weights := learners(self)):
            return operators.without_gradient(run, [x, *weights])
        return run()


class _Recurrent(Int8):
    """Goes before one of the mixins for float weights, and gives it packed layers instead."""

    quantize: str | None = "int8"

    def _int8_layout(self: Any) -> RecurrentLayout:
        shapes = {name: tuple(p.shape) for name, p in self._parameters.items() if p is not None}
        return RecurrentLayout(self._layout(), shapes)

    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        input = computed(input)
        x = input.data if isinstance(input, nn.utils.rnn.PackedSequence) else input
        if self._runs_stock(x):
            self._list_weights()
            return stock_forward(self)(input, hx)
        call = partial(super().forward, input, hx)
        if is_compiling() or not torch.is_grad_enabled():
            return call()
        return operators.without_gradient(
            call, [x, *(self._given_states(hx) or ()), *learners(self)]
        )

    def _weights(self) -> list[Tensor]:
        return []

    def _takes(self, x: Any, states: Any, _weights: object) -> bool:
        if is_compiling():
            takes = x.dtype in FLOATS and not is_exporting()
        else:
            takes = states is not None and _core.are_plain(x, *states)
        if takes and states is not None and not torch.is_autocast_enabled("cpu"):
            return True
        self._list_weights()  # For the stock code.
        return False

    def _run(self: Any, x: Tensor, lengths: Any, states: Any, _weights: object) -> Any:
        if is_compiling():
            stack = self._layout()
            widths = getattr(self, "proj_size", 0) or self.hidden_size, self.hidden_size
            sizes = stack.directions * widths[0], stack.directions * stack.num_layers
            handle = self._onepass_data
            results = operators.recurrent(x, handle, states, [*sizes, *widths[: len(states)]])
        else:
            results = rnn_stack.run(self._onepass.layers, x, lengths, states, False)
        return results if x.dtype == torch.float32 else [result.to(x.dtype) for result in results]


class LSTM(_Recurrent, recurrent_mixins.LSTM):
    kind = "int8_lstm"


class GRU(_Recurrent, recurrent_mixins.GRU):
    kind = "int8_gru"


class LSTMCell(_Recurrent, recurrent_mixins.LSTMCell):
    kind = "int8_lstm_cell"


class GRUCell(_Recurrent, recurrent_mixins.GRUCell):
    kind = "int8_gru_cell"
