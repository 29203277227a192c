"""A model's inputs as it declares them, and users' arrays brought to that form."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]
_BATCH = 8


class Input(NamedTuple):
    dtype: np.dtype[Any] | None
    """None for a sequence, a map or an optional."""
    shape: tuple[int | str, ...] | None
    """An axis that is neither fixed nor named has the name ""."""
    has_default: bool


def declared(model: onnx.ModelProto) -> dict[str, Input]:
    defaults = {tensor.name for tensor in model.graph.initializer}
    found = {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        is_known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
        shape = tuple(
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param
            for d in tensor.shape.dim
        )
        found[info.name] = Input(
            onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if is_known else None,
            shape if tensor.HasField("shape") else None,
            info.name in defaults,
        )
    return found


def required(inputs: Mapping[str, Input]) -> list[str]:
    return [name for name, each in inputs.items() if not each.has_default]


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def conform(name: str, array: NDArray[Any], wanted: Input) -> NDArray[Any]:
    """Gives it the input's type, if only rounding is lost, and a batch axis that it lacks."""
    if wanted.shape and len(wanted.shape) == array.ndim + 1:
        array = array[None]
    elif wanted.shape == () and array.shape == (1,):
        array = array.reshape(())
    if (dtype := wanted.dtype) is None or array.dtype == dtype:
        return array
    if dtype.kind == "O" and array.dtype.kind in "OSU":
        return np.char.decode(array) if array.dtype.kind == "S" else array
    if dtype.kind == "O" or not (array.dtype.kind in "biu" or is_float(array.dtype)):
        kind = "strings" if dtype.kind == "O" else dtype.name
        raise ValueError(f"{name} holds {array.dtype.name}, but the model takes {kind}")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    lost = np.isfinite(cast) != np.isfinite(array) if is_float(dtype) else cast != array
    if lost.any():
        raise ValueError(f"{name} holds {array[lost][0]}, but the model takes {dtype.name}")
    return cast


def _open(path: Path, inputs: Mapping[str, Input]) -> tuple[Feed, list[str]]:
    """The arrays that are inputs, and the other keys, which are not read."""
    with path.open("rb") as file:
        try:
            archive = np.load(file)
            names = {key: key for key in archive.files}
            is_positional = all(re.fullmatch(r"arr_\d+", key) for key in names)
            if is_positional and len(names) == len(required(inputs)) and not names.keys() & inputs:
                names = dict(zip(names, required(inputs), strict=True))
            arrays = {name: archive[key] for key, name in names.items() if name in inputs}
        except MemoryError:
            raise
        except Exception as error:  # Each layer of the format has errors of its own.
            hint = "; pad rows to one length" if "Object arrays" in str(error) else ""
            raise ValueError(
                f"{path} is not an .npz file of arrays, or is damaged{hint}"
            ) from error
    return arrays, [name for name in names.values() if name not in inputs]


def read(path: Path, model: onnx.ModelProto) -> tuple[Feed, list[str]]:
    """The inputs in an .npz file, and notes for the report."""
    inputs = declared(model)
    arrays, others = _open(path, inputs)
    if not arrays:
        raise ValueError(
            f"{path} holds {', '.join(others) or 'nothing'}, but the model's inputs are "
            f"{', '.join(required(inputs)) or 'none'}"
        )
    try:
        feed = {name: conform(name, array, inputs[name]) for name, array in arrays.items()}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return feed, [f"{path} also holds {', '.join(others)}, which the model does not take."][
        : len(others)
    ]


def batches(arrays: Feed, model: onnx.ModelProto, size: int | None = _BATCH) -> Iterator[Feed]:
    """Cuts the arrays of a file into inputs, along their first axis where they all share it.

    `size` is for a model that takes any. With None, such a model gets the arrays whole.
    """
    inputs = declared(model)
    shapes = [(array.shape, inputs[name].shape or ()) for name, array in arrays.items()]
    counts = {shape[:1] for shape, _ in shapes}
    count = counts.pop()[0] if len(counts) == 1 and () not in counts else None
    firsts = {
        (dims[0] if isinstance(dims[0], int) else size) if dims else None for _, dims in shapes
    }
    if count and all(len(shape) == len(dims) + 1 for shape, dims in shapes):
        yield from ({name: a[k, ...] for name, a in arrays.items()} for k in range(count))
    elif count is not None and len(firsts) == 1 and (step := firsts.pop()):
        for first in range(0, count, step):
            yield {name: array[first : first + step] for name, array in arrays.items()}
    else:
        yield dict(arrays)
