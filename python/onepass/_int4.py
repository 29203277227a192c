"""Smooths layers for int4, and chooses those that stay in int8."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from onepass import _suitability
from onepass._linear import QuantizedLinear
from onepass._suitability import Floats, Observed

_Layer = TypeVar("_Layer", bound=Hashable)
_FEWEST_INPUTS = 32
_SHARE_IN_INT8 = 0.06
_MOST_LOSS = 0.5


def takes(inputs: int) -> bool:
    """Whether rows of this length can be in int4. Rotation does not make shorter ones normal."""
    return inputs >= _FEWEST_INPUTS and inputs % 2 == 0


def smooth_scale(
    sizes: Sequence[Floats], powers: NDArray[np.float64], *, is_random: bool = False
) -> Floats:
    """For layers with columns of these sizes, whose inputs have these `channel_powers`."""
    return _suitability.shared_scale(sizes, np.sqrt(powers).astype(np.float32), is_random=is_random)


def loss(weight: Floats, seen: Observed, scale: Floats) -> float:
    """The mean squared error of a layer in int4, over the squared size of its usual result.

    It is about 0.01, and far more where a few tokens have huge inputs. The maxima stand for those.
    """
    rows = np.concatenate([seen.rows, seen.maxima[None]])
    expected = np.einsum("tk,nk->tn", rows, weight)
    found = QuantizedLinear(weight, smooth_scale=scale, rotate=True, weights="int4")(rows)
    usual = np.median(np.square(expected, dtype=np.float64).sum(1))
    error = np.square(found - expected, dtype=np.float64).sum(1).mean()
    return float(error / usual) if usual else float(error > 0)


def suffering_most(losses: Mapping[_Layer, float], sizes: Mapping[_Layer, int]) -> set[_Layer]:
    """The layers that int4 would ruin, and then those that lose most for their size."""
    kept = {layer for layer, own in losses.items() if not own <= _MOST_LOSS}
    room = _SHARE_IN_INT8 * sum(sizes.values()) - sum(sizes[layer] for layer in kept)
    for layer in sorted(losses, key=lambda layer: -losses[layer] / sizes[layer]):
        if layer not in kept and sizes[layer] <= room:
            kept.add(layer)
            room -= sizes[layer]
    return kept
