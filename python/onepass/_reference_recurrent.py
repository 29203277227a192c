"""LSTM and GRU as NumPy loops, in the type of their arguments and PyTorch's gate order.

In float64 they are the reference; in float32, the benchmark's NumPy peer.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onepass._reference import Values

State = Sequence[Values]


class Weights(NamedTuple):
    """One direction's, as `torch.nn.LSTM` has them."""

    input: Values
    hidden: Values
    input_bias: Values
    hidden_bias: Values
    projection: Values | None = None


Step = Callable[[Weights, Values, State], State]


def _sigmoid(x: Values) -> Values:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


def lstm_step(weights: Weights, from_x: Values, state: State) -> State:
    """Returns the next h and c."""
    i, f, g, o = np.split(from_x + state[0] @ weights.hidden.T + weights.hidden_bias, 4, -1)
    c = _sigmoid(f) * state[1] + _sigmoid(i) * np.tanh(g)
    h = _sigmoid(o) * np.tanh(c)
    return h if weights.projection is None else h @ weights.projection.T, c


def gru_step(weights: Weights, from_x: Values, state: State) -> State:
    """Returns the next h, with the reset gate applied after the product."""
    x_r, x_z, x_n = np.split(from_x, 3, -1)
    h_r, h_z, h_n = np.split(state[0] @ weights.hidden.T + weights.hidden_bias, 3, -1)
    n = np.tanh(x_n + _sigmoid(x_r + h_r) * h_n)
    return [n + _sigmoid(x_z + h_z) * (state[0] - n)]


def run(
    step: Step, directions: Sequence[Weights], x: Values, lengths: Values, initial: State
) -> tuple[Values, ...]:
    """Returns y and the final states. A second direction runs backwards."""
    y = np.zeros((*x.shape[:2], len(directions), initial[0].shape[-1]), x.dtype)
    states = [state.copy() for state in initial]
    for index, weights in enumerate(directions):
        from_x = (x.reshape(-1, x.shape[-1]) @ weights.input.T + weights.input_bias).reshape(
            *x.shape[:2], len(weights.input)
        )
        for time in range(len(x))[:: -1 if index else 1]:
            running = time < lengths
            new = step(weights, from_x[time, running], [s[index, running] for s in states])
            for state, value in zip(states, new, strict=True):
                state[index, running] = value
            y[time, running, index] = new[0]
    return y.reshape(*x.shape[:2], y.shape[2] * y.shape[3]), *states
