"""One recurrent layer with PyTorch's initialization, as each contender holds it."""

import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import onepass
from onepass import _reference_recurrent as loops
from onepass._reference import Values
from onepass.bench._case import Random, per_channel_int8

_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def quantize_dynamic(module: Any) -> Any:
    """PyTorch's own int8 form of a module."""
    torch = importlib.import_module("torch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        wrapped = torch.nn.Sequential(module)
        return torch.ao.quantization.quantize_dynamic(wrapped, {type(module)}, torch.qint8)[0]


class Layer:
    """`kind` is "LSTM" or "GRU"."""

    def __init__(self, kind: str, random: Random, inputs: int, units: int, directions: int) -> None:
        self.kind, self.inputs, self.units, self.directions = kind, inputs, units, directions
        self.direction = "forward" if directions == 1 else "bidirectional"
        self.states = ["h0", "c0"] if kind == "LSTM" else ["h0"]
        rows, limit = (2 + len(self.states)) * units, units**-0.5
        self.weights = [
            random.uniform(-limit, limit, directions, rows, *width)
            for width in ([inputs], [units], [], [])
        ]

    def ours(self, quantize: str | None) -> onepass.LSTM | onepass.GRU:
        """The packed layer."""
        w, r, w_bias, r_bias = self.weights
        if self.kind == "LSTM":
            return onepass.LSTM(w, r, w_bias + r_bias, direction=self.direction, quantize=quantize)
        return onepass.GRU(w, r, w_bias, r_bias, direction=self.direction, quantize=quantize)

    def loop(self, x: Values, lengths: Values, states: Sequence[Values]) -> tuple[Values, ...]:
        """The NumPy loop, in x's type."""
        weights = [w.astype(x.dtype, copy=False) for w in self.weights]
        return loops.run(
            loops.lstm_step if self.kind == "LSTM" else loops.gru_step,
            [loops.Weights(*one) for one in zip(*weights, strict=True)],
            x,
            lengths,
            [state.astype(x.dtype) for state in states],
        )

    def module(self, *, cell: bool = False) -> Any:
        """PyTorch's layer, or its cell."""
        torch = importlib.import_module("torch")
        if cell:
            module, suffixes = getattr(torch.nn, f"{self.kind}Cell")(self.inputs, self.units), [""]
        else:
            both = self.directions == 2
            module = getattr(torch.nn, self.kind)(self.inputs, self.units, bidirectional=both)
            suffixes = ["_l0", "_l0_reverse"][: self.directions]
        module.load_state_dict(
            {
                name + suffix: torch.from_numpy(values[index])
                for name, values in zip(_NAMES, self.weights, strict=True)
                for index, suffix in enumerate(suffixes)
            }
        )
        return module.eval().requires_grad_(False)

    def onnx_weights(self, *, int8: bool) -> dict[str, Values]:
        """The constants that `onnx_node` names."""
        order = [0, 3, 1, 2] if self.kind == "LSTM" else [1, 0, 2]
        w, r, *biases = (
            np.concatenate([np.split(values, len(order), 1)[gate] for gate in order], 1)
            for values in self.weights
        )
        constants = {"W": w, "R": r, "B": np.concatenate(biases, 1)}
        for name in "WR" if int8 else "":
            quantized, scale = per_channel_int8(constants[name].swapaxes(1, 2), 1)
            constants |= {f"{name}_int8": quantized, f"{name}_scale": scale}
            constants[f"{name}_zero"] = np.zeros(scale.shape, np.int8)
        return constants

    def onnx_node(self, y: str, lengths: str, *, int8: bool) -> str:
        """A node from x and the states to `y`, out1 and out2. ONNX Runtime has no int8 GRU."""
        options = f'hidden_size={self.units}, direction="{self.direction}"'
        if self.kind == "GRU":
            return f"{y}, out1 = GRU<{options}, linear_before_reset=1>(x, W, R, B, {lengths}, h0)"
        if not int8:
            return f"{y}, out1, out2 = LSTM<{options}>(x, W, R, B, {lengths}, h0, c0)"
        return f"""{y}, out1, out2 = com.microsoft.DynamicQuantizeLSTM<{options}>(
            x, W_int8, R_int8, B, {lengths}, h0, c0, "", W_scale, W_zero, R_scale, R_zero)"""
