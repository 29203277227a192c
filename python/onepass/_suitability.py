"""Whether int8 suits a layer, and the factors that make it safe. Both passes ask here."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onepass import _core
from onepass._linear import QuantizedLinear
from onepass._quantizers import smoothing_scale
from onepass._typing import Array

Floats = NDArray[np.float32]

KEPT_ROWS = 64
_MEASURED_OUTPUTS = 256
_JUDGED_OUTPUTS = 64
_NARROWEST_TABLE = 16
_LEAST_TABLE_SHARE = 0.02
_LARGE_IN_ANY_MODEL = 16_000_000
_MOST_ERROR = 0.1
_MOST_OF_THE_SPREAD = 0.25
_FEWEST_FOR_A_SPREAD = 8
_FEWEST_FOR_A_SIGN = 256
"""Fewer results may all be positive by chance."""


def channel_powers(rows: Floats) -> NDArray[np.float64]:
    """The sums of their squares. Every row counts alike, as a first token can be far larger."""
    squares = np.square(rows, dtype=np.float64)
    squares /= squares.sum(1, keepdims=True) + np.finfo(np.float64).tiny
    return np.asarray(squares.sum(0))


class Observed:
    """What the sample inputs gave a layer: each channel's maximum and power, and some rows."""

    def __init__(self, width: int) -> None:
        self.maxima: Floats = np.zeros(width, np.float32)
        self.rows: Floats = np.zeros((0, width), np.float32)
        self.powers = np.zeros(width)
        self.is_from_random_ids = False
        self._lots = np.zeros(0)
        self._random = np.random.default_rng(0)

    def add(self, maxima: Floats, rows: Floats) -> None:
        self.maxima = np.maximum(self.maxima, maxima)
        self.powers += channel_powers(rows) if np.isfinite(maxima).all() else 0
        lots = np.concatenate([self._lots, self._random.random(len(rows))])
        kept = lots.argsort()[:KEPT_ROWS]
        self.rows, self._lots = np.concatenate([self.rows, rows])[kept], lots[kept]


class Survey(NamedTuple):
    obstacle: str
    """Why the layer must stay in float, if it must."""
    sizes: Floats
    """Those of its columns, relative to each other."""


def survey(weight: Array, bias: Array | None, *, is_recurrent: bool = False) -> Survey:
    """What an `[N, K]` weight tells without data. Of a recurrent layer, give the input's weight."""
    obstacle, sizes = _core.survey_layer(weight, bias, not is_recurrent)
    return Survey(obstacle, np.asarray(sizes))


def neighbours_scales(sizes: Sequence[Floats]) -> list[Floats]:
    """The `smooth_scale` of layers of one width, of which neighbours may read the same rows."""
    return list(_core.balance_layers(np.stack(sizes), False) * smoothing_scale(len(sizes[0])))


def shared_scale(
    sizes: Sequence[Floats], inputs: Floats | None = None, *, is_random: bool = False
) -> Floats:
    """The one `smooth_scale` of layers that read the same rows, given those channels' sizes.

    Random ids miss tokens such as a separator, which are huge in channels that are otherwise quiet.
    So sizes from those shrink the larger channels, and enlarge none.
    """
    factors = _core.balance_layers(np.stack(sizes), True)[0]
    weights = np.sqrt(np.square(sizes).mean(0))
    balanced = () if inputs is None else (inputs * factors, weights / factors)
    smoothing = smoothing_scale(len(factors), *balanced)
    limit = np.median(np.abs(smoothing)) if is_random else np.inf
    scale: Floats = factors * smoothing.clip(-limit, limit)
    return scale


def calibrated_scale(sizes: Sequence[Floats], seen: Sequence[Observed]) -> Floats:
    """The same for int8, from what the sample inputs gave any of the layers.

    A channel's RMS sets the error of most tokens, and its maximum that of the few huge ones that
    attention relies on. Their geometric mean serves both.
    """
    if not any(each.maxima.any() for each in seen):
        return shared_scale(sizes)
    maxima = np.max([each.maxima for each in seen], 0)
    # The maxima count as a row, since a rare channel may be silent in those that were kept.
    rms = np.sqrt(sum((each.powers for each in seen), channel_powers(maxima[None])))
    is_random = any(each.is_from_random_ids for each in seen)
    return shared_scale(sizes, np.sqrt(maxima * rms).astype(np.float32), is_random=is_random)


def is_large_table(shape: Sequence[int], weights: int) -> bool:
    """Among so many weights in all. Code often reads a small one whole, as it does positions."""
    least = min(_LEAST_TABLE_SHARE * weights, _LARGE_IN_ANY_MODEL)
    return shape[1] >= _NARROWEST_TABLE and shape[0] * shape[1] >= least


def judged_outputs(count: int) -> slice:
    """Enough of a layer's outputs to choose between two ways of smoothing it."""
    return slice(None, None, -(-count // _JUDGED_OUTPUTS))


def _row_errors(weight: Floats, rows: Floats, scales: Sequence[Floats]) -> list[float]:
    """For each scale. Every row counts alike, as a first token can be far larger than the rest."""
    expected = np.einsum("tk,nk->tn", rows, weight)
    sizes = np.square(expected, dtype=np.float64).sum(1) + np.finfo(np.float64).tiny
    found = (QuantizedLinear(weight, smooth_scale=scale, rotate=True)(rows) for scale in scales)
    return [float((np.square(y - expected, dtype=np.float64).sum(1) / sizes).sum()) for y in found]


def better_scale(
    sizes: Sequence[Floats],
    seen: Observed,
    rows: Floats,
    samples: Sequence[Floats],
    plain_scales: Sequence[Floats],
) -> Floats | None:
    """The calibrated `smooth_scale` of layers that read the same rows, if other rows show a gain.

    `samples` are each layer's `judged_outputs`, and `plain_scales` theirs without data.
    """
    if not (np.isfinite(seen.maxima).all() and np.isfinite(rows).all() and seen.maxima.any()):
        return None
    scale = calibrated_scale(sizes, [seen])
    pairs = zip(samples, plain_scales, strict=True)
    after, before = np.sum([_row_errors(w, rows, (scale, plain)) for w, plain in pairs], 0)
    return scale if after < before else None


def self_calibration_note(gaining: int, layers: int) -> str:
    return (
        f"Random token ids calibrated {gaining} of {layers} layers: those that gained on more ids."
    )


def measured_outputs(count: int) -> slice:
    """Enough of a layer's outputs to tell its error."""
    return slice(None, None, -(-count // _MEASURED_OUTPUTS))


class Measurement(NamedTuple):
    error: float
    """The norm of the difference from float, over that of the float results."""
    obstacle: str


def _norm(values: NDArray[np.float64]) -> float:
    return float(np.sqrt(np.square(values).sum()))


def measure(
    weight: Floats, bias: Floats | None, rows: Floats, smooth_scale: Floats | None
) -> Measurement:
    """Runs a layer in int8 and in float. A recurrent layer's input has no `smooth_scale`."""
    layer = QuantizedLinear(
        weight, bias, smooth_scale=smooth_scale, rotate=smooth_scale is not None
    )
    found = layer(rows)
    # Here and in `_norm`, BLAS would leave its threads spinning beside ours.
    expected = np.einsum("tk,nk->tn", rows, np.ascontiguousarray(weight)).astype(np.float64)
    expected += 0 if bias is None else bias
    gap, size = _norm(found - expected), _norm(expected)
    error = gap / size if size else float(gap > 0)
    if not error <= _MOST_ERROR:
        return Measurement(error, f"int8 has an error of over {_MOST_ERROR} on the sample inputs")
    # A norm over the batch, for one, takes away what all the results share.
    spread = _norm(expected - expected.mean(0))
    is_varied = len(np.unique(expected.sum(1))) >= _FEWEST_FOR_A_SPREAD
    if is_varied and gap > _MOST_OF_THE_SPREAD * spread:
        return Measurement(error, "int8 drowns the differences among its sample inputs")
    if expected.size >= _FEWEST_FOR_A_SIGN and expected.min() >= 0 > found.min():
        return Measurement(error, "int8 gives negative results on samples that give it none")
    return Measurement(error, "")
