"""Turns a problem into calls without arguments, for each peer that is installed."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onepass._reference import Values
from onepass.bench._case import Problem

Call = Callable[[], Any]


class Setting(NamedTuple):
    """One problem at one thread count."""

    problem: Problem
    arguments: Sequence[Any]
    """The inputs and weights that we get: tensors if PyTorch takes part, else NumPy arrays."""
    outputs: Sequence[Values]
    """Our outputs, whose types a peer must produce too."""
    threads: int
    any_shape: bool = False
    """Whether torch.compile keeps one kernel for all shapes."""


def to_torch(array: Values) -> Any:
    """A copy in PyTorch's own memory, with the same strides."""
    torch = importlib.import_module("torch")
    bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).clone()


def to_numpy(array: Any) -> Values:
    """A view of an array or a tensor."""
    if isinstance(array, np.ndarray):
        return array
    bits = array.view(getattr(importlib.import_module("torch"), f"int{8 * array.element_size()}"))
    return np.asarray(bits.numpy().view(str(array.dtype).removeprefix("torch.")))


def as_arrays(result: Any) -> list[Values]:
    """The outputs of a call."""
    return [to_numpy(array) for array in (result if isinstance(result, tuple | list) else [result])]


def _numpy(setting: Setting) -> Iterator[Call]:
    arrays = as_arrays(setting.arguments)

    def call() -> list[Values]:
        widened = (a.astype(np.float32) if a.itemsize == 2 else a for a in arrays)
        results = as_arrays(setting.problem.numpy(*widened))
        return [
            a.astype(b.dtype, copy=False) for a, b in zip(results, setting.outputs, strict=True)
        ]

    yield call


def _eager(setting: Setting) -> Iterator[Call]:
    for form in setting.problem.torch(importlib.import_module("torch")):
        yield partial(form, *setting.arguments)


def forget_compiled() -> None:
    """Drops torch.compile's kernels, whose guards would slow the next ones."""
    importlib.import_module("torch").compiler.reset()
    importlib.import_module("torch._dynamo.config").recompile_limit = 64  # type: ignore[attr-defined]


def _compiled(setting: Setting) -> Iterator[Call]:
    torch = importlib.import_module("torch")
    if not setting.any_shape:
        forget_compiled()
    for form in (setting.problem.compiled or setting.problem.torch)(torch):
        if setting.any_shape:
            yield partial(torch.compile(form, dynamic=True, fullgraph=True), *setting.arguments)
            continue
        call = partial(torch.compile(form, dynamic=False, fullgraph=True), *setting.arguments)
        _, sources = importlib.import_module("torch._inductor.utils").run_and_get_code(call)
        if any("cpp_fused" in source and "at::vec::" not in source for source in sources):
            raise AssertionError("torch.compile emitted scalar code, which is no fair peer")
        yield call


def _onnxruntime(setting: Setting) -> Iterator[Call]:
    yield from importlib.import_module("onepass.bench._onnxruntime").forms(setting)


class Peer(NamedTuple):
    """The packages that a peer needs, and its ways to solve a problem."""

    packages: Sequence[str]
    forms: Callable[[Setting], Iterator[Call]]

    def installed(self) -> bool:
        """Whether its packages are there."""
        return all(importlib.util.find_spec(package) for package in self.packages)


PEERS = {
    "numpy": Peer([], _numpy),
    "eager": Peer(["torch"], _eager),
    "compile": Peer(["torch"], _compiled),
    "onnxruntime": Peer(["onnx", "onnxruntime"], _onnxruntime),
}
