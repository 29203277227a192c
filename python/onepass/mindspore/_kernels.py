"""Checks a call, and makes its `ops.Custom` primitive."""

import copy
import functools
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mindspore
import numpy as np

from onepass import _core
from onepass._planning import TensorSpec, infer
from onepass._table import OPERATORS
from onepass.mindspore._entry_points import SYMBOLS, encode


def library_path() -> str:
    """The file that holds the entry points, for `ops.Custom(func_type="aot")`."""
    return str(Path(_core.__file__).with_name("libonepass_mindspore.so"))


def _named(value: Any) -> Any:
    """A MindSpore type as its name, and anything else as it is."""
    if not isinstance(value, mindspore.Type):
        return value
    return str(value).lower().replace("float8e", "float8_e")


def _infer(operator: str, specs: dict[str, TensorSpec], options: dict[str, Any]) -> tuple[Any, ...]:
    first, *others = OPERATORS[operator].inputs
    results = infer(operator, specs[first], **{name: specs.get(name) for name in others}, **options)
    return (results,) if isinstance(results, TensorSpec) else tuple(results)


@dataclass(frozen=True)
class _Call:
    """All of a call but its shapes and data. Equal calls share a primitive."""

    operator: str
    inputs: tuple[tuple[str, str], ...]
    outputs: tuple[str, ...]
    numbers: tuple[float, ...]
    options: dict[str, Any] = field(compare=False, repr=False)

    def shapes(self, *given: Any) -> Any:
        """The outputs' shapes, from those of the inputs and of the options tensor."""
        specs = {
            name: TensorSpec(shape, dtype)
            for (name, dtype), shape in zip(self.inputs, given[:-1], strict=True)
        }
        results = _infer(self.operator, specs, self.options)
        return _one_or_all([result.shape for result in results if result])


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


@functools.lru_cache(maxsize=1024)
def _kernel(call: _Call) -> tuple[Any, Any]:
    device = mindspore.get_context("device_target")
    if device != "CPU":
        raise ValueError(f"{call.operator}: MindSpore's device must be CPU, got {device}")
    # The primitive outlives the call, and the caller may change a list among the options.
    call = copy.deepcopy(call)
    symbol = SYMBOLS[call.operator]
    # With a bare element type, a graph would take a result of rank 0 for a Python number.
    types = [mindspore.dtype.TensorType(getattr(mindspore.dtype, name)) for name in call.outputs]
    # Without a bprop, MindSpore refuses to differentiate the primitive.
    path = f"{library_path()}:{symbol}"
    kernel = mindspore.ops.Custom(path, call.shapes, _one_or_all(types), "aot")
    # MindSpore caches inferred types and kernels by a primitive's attributes.
    kernel.add_prim_attr("onepass_call", repr(call))
    return kernel, mindspore.Tensor(np.array(call.numbers, np.float64))


def prepare(operator: str, types: tuple[Any, ...], values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the primitive, its options tensor, and each result's place among its outputs.

    `types` has `(shape, dtype)` for each input that is a tensor, and else whether it is None.
    `values` has the first of the options: those that the entry point takes.
    """
    entry = OPERATORS[operator]
    specs: dict[str, TensorSpec] = {}
    for name, given in zip(entry.inputs, types, strict=True):
        if isinstance(given, tuple):
            shape, dtype = given
            # A running graph cannot call back into Python to infer the outputs' shapes.
            if shape is None or any(size is None or size < 0 for size in shape):
                raise ValueError(f"{operator}: {name} must not have a dynamic shape, got {shape}")
            specs[name] = TensorSpec(shape, _named(dtype))
        elif not given or not specs:
            raise TypeError(f"{operator}: {name} must be a MindSpore tensor")
    options = {each.name: _named(value) for each, value in zip(entry.options, values, strict=False)}
    results = _infer(operator, specs, options)

    bits = sum(1 << entry.inputs.index(name) for name in specs)
    call = _Call(
        operator,
        tuple((name, spec.dtype) for name, spec in specs.items()),
        tuple(result.dtype for result in results if result),
        (float(bits), *encode(operator, options, results)),
        options,
    )
    places = itertools.count()
    return *_kernel(call), tuple(next(places) if result else None for result in results)
