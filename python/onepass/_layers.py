"""What the layers with packed weights share, the recurrent ones, and `dynamic_rnn_v2`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from onepass import _core
from onepass._typing import Array


def check_quantize(caller: str, quantize: object) -> None:
    """For the front ends, which take the option long before they pack a layer."""
    if quantize not in (None, "int8"):
        raise ValueError(f"{caller}: quantize must be None or 'int8', got {quantize!r}")


class Layer:
    """Owns a packed copy of its weights. It never changes, so threads can share it."""

    __slots__ = ("__weakref__", "_packed")
    _packed: "_core.Packed"

    @property
    def packed_bytes(self) -> int:
        """The memory that the packed weights take."""
        return self._packed.packed_bytes

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} cannot be pickled: save its weights, and pack them again"
        )


class _Recurrent(Layer):
    __slots__ = ("_options",)
    _options: dict[str, Any]

    def _portable(self, arrays: Sequence[Any], input_bias: str) -> dict[str, Any]:
        matrices = "weight_ih", "weight_hh", "weight_hr"
        names = (*matrices, *(f"{name}_scale" for name in matrices), input_bias, "bias_hh")
        given = {name: a for name, a in zip(names, arrays, strict=True) if a is not None}
        return given | self._options


class LSTM(_Recurrent):
    """A whole LSTM layer.

    With D directions, the weights are `[D, 4H, I]`, `[D, 4H, H]` and `[D, 4H]`; the D axis may be
    left out when it is 1. `bias` is the sum of PyTorch's two. `weight_hr`, `[D, P, H]`, projects h
    to P. `direction` is "forward", "reverse" or "bidirectional". `gate_order` is any order of the
    letters: ONNX has "iofg". `quantize` is None or "int8". Weights that are int8 already come with
    a float32 scale for each of their rows.
    """

    __slots__ = ()

    def __init__(
        self,
        weight_ih: Array,
        weight_hh: Array,
        bias: Array | None = None,
        *,
        weight_hr: Array | None = None,
        direction: str = "forward",
        gate_order: str = "ifgo",
        forget_bias: float = 0.0,
        quantize: str | None = None,
        weight_ih_scale: Array | None = None,
        weight_hh_scale: Array | None = None,
        weight_hr_scale: Array | None = None,
    ) -> None:
        weights = weight_ih, weight_hh, bias, weight_hr
        scales = weight_ih_scale, weight_hh_scale, weight_hr_scale
        options = direction, gate_order, forget_bias, quantize
        self._packed = _core.pack_lstm(*weights, *scales, *options)
        self._options = {"direction": direction, "gate_order": gate_order}

    def int8_weights(self) -> dict[str, Any]:
        """The keywords that build this int8 layer again, on any CPU. The arrays are NumPy's."""
        return self._portable(_core.lstm_int8_weights(self._packed), "bias")

    def __call__(
        self,
        x: Array,
        lengths: Array | None = None,
        h0: Array | None = None,
        c0: Array | None = None,
        *,
        batch_first: bool = False,
    ) -> tuple[Array, Array, Array]:
        """Runs x, `[T, B, I]`, and returns `(y, h, c)`.

        y is `[T, B, D * H]` in x's type, and 0 past each of the `lengths`. States are `[D, B, H]`,
        and are returned as float32. `batch_first` swaps the first two axes of x and y.
        """
        return _core.lstm(self._packed, x, lengths, h0, c0, batch_first)


class GRU(_Recurrent):
    """A whole GRU layer.

    It is like `LSTM`, with 3H for 4H; ONNX's `gate_order` is "zrn". Without `linear_before_reset`
    the reset gate scales h before its product, as ONNX does by default.
    """

    __slots__ = ()

    def __init__(
        self,
        weight_ih: Array,
        weight_hh: Array,
        bias_ih: Array | None = None,
        bias_hh: Array | None = None,
        *,
        direction: str = "forward",
        gate_order: str = "rzn",
        linear_before_reset: bool = True,
        quantize: str | None = None,
        weight_ih_scale: Array | None = None,
        weight_hh_scale: Array | None = None,
    ) -> None:
        weights = weight_ih, weight_hh, bias_ih, bias_hh, weight_ih_scale, weight_hh_scale
        self._options = {
            "direction": direction,
            "gate_order": gate_order,
            "linear_before_reset": linear_before_reset,
        }
        self._packed = _core.pack_gru(*weights, *self._options.values(), quantize)

    def int8_weights(self) -> dict[str, Any]:
        """The keywords that build this int8 layer again, on any CPU. The arrays are NumPy's."""
        return self._portable(_core.gru_int8_weights(self._packed), "bias_ih")

    def __call__(
        self,
        x: Array,
        lengths: Array | None = None,
        h0: Array | None = None,
        *,
        batch_first: bool = False,
    ) -> tuple[Array, Array]:
        """Runs x, `[T, B, I]`, and returns `(y, h)`, as `LSTM` does."""
        return _core.gru(self._packed, x, lengths, h0, None, batch_first)


class DynamicRnnV2Result(NamedTuple):
    """The outputs of `dynamic_rnn_v2`. The last five are None without `return_gates`."""

    y: Array
    output_h: Array
    output_c: Array
    i: Array
    j: Array
    f: Array
    o: Array
    tanhc: Array


def dynamic_rnn_v2(
    x: Array,
    weight_input: Array,
    weight_hidden: Array,
    b: Array | None = None,
    seq_length: Array | None = None,
    init_h: Array | None = None,
    init_c: Array | None = None,
    *,
    gate_order: str = "ijfo",
    forget_bias: float = 0.0,
    direction: str = "forward",
    quantize: str | None = None,
    return_gates: bool = False,
) -> DynamicRnnV2Result:
    """One direction of an LSTM in CANN's terms. It packs its weights at every call.

    The weights are `[I, 4H]` and `[H, 4H]`, and states are `[1, B, H]`. `gate_order` is "ijfo"
    (input, candidate, forget, output) or "ifco".
    """
    arrays = x, weight_input, weight_hidden, b, seq_length, init_h, init_c
    return DynamicRnnV2Result._make(
        _core.dynamic_rnn_v2(*arrays, gate_order, forget_bias, direction, quantize, return_gates)
    )
