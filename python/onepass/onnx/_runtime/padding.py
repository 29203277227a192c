"""Which positions of a model's outputs are promised to be zeros."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onepass.onnx._model import storage, zeros
from onepass.onnx._runtime.sessions import open_session, quiet_options, refusals


def _broadcastable(real: NDArray[Any], axes: tuple[int, ...], rank: int) -> NDArray[Any]:
    arranged = real.ravel() if axes[0] == axes[1] else real.T if axes[0] > axes[1] else real
    return np.expand_dims(arranged, tuple(axis for axis in range(rank) if axis not in axes))


def real_positions(
    changed: Path, samples: Sequence[Mapping[str, Any]]
) -> list[dict[str, NDArray[Any]]]:
    """For each sample and each such output, bools that broadcast to it and are false there.

    Only `skip_padding=True` makes such outputs.
    """
    stored = storage.load(changed)
    if not (promises := zeros.promises(stored.proto)):
        return [{} for _ in samples]
    masks = [*{promise.real: None for promise in promises.values()}]
    for name in masks:
        stored.proto.graph.output.add(name=name)
    with storage.temporary(stored) as path:
        session = open_session(path, quiet_options())
    found = []
    for inputs in samples:
        with refusals():
            results = dict(
                zip([*promises, *masks], session.run([*promises, *masks], inputs), strict=True)
            )
        found.append(
            {
                name: _broadcastable(results[real], axes, results[name].ndim)
                for name, (real, axes) in promises.items()
            }
        )
    return found
