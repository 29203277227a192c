"""Inputs that show what a rewrite can get wrong: padding, a long row and large values.

They are made of the user's own arrays where there are some.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onepass.onnx._model.storage import Stored
from onepass.onnx._runtime.inputs import Feed, declared, is_float, required
from onepass.onnx._runtime.sessions import RuntimeRefusal

_SHORT = 16
_LONG = (300, 128, 64, 32)
"""Past the usual windows of attention. A model may have fewer positions."""
_LARGEST = 2**26
_LARGEST_LONG = 2**21
_MOVES = {
    "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Transpose",
    "Slice", "Gather", "GatherND",
}  # fmt: skip

Role = Literal["floats", "tokens", "positions", "mask", "documents", "lengths", "flag", "unknown"]


@dataclass(frozen=True)
class Form:
    """One way to fill the inputs."""

    batch: int = 1
    length: int = _SHORT
    padding: Literal["right", "left"] | None = None
    scale: float = 1.0
    flags: bool = False
    largest: int = _LARGEST


class Trial(NamedTuple):
    label: str
    forms: list[Form]
    """The first that the original model runs on is taken."""
    is_vital: bool = False
    """Without it, made-up inputs say too little."""


class _Uses:
    """What the graph does with its inputs, seen through the nodes that only move values."""

    def __init__(self, stored: Stored) -> None:
        self.table_rows: dict[str, int] = {}
        self.pad_tokens: dict[str, int] = {}
        self.self_compared: set[str] = set()
        self.lengths: set[str] = set()
        origins = {info.name: info.name for info in stored.proto.graph.input}
        tensors = {tensor.name: tensor for tensor in stored.tensors()}
        for node in stored.nodes():
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                tensors[node.output[0]] = node.attribute[0].t
            first, second = (*map(origins.get, node.input), None, None)[:2]
            given = [tensors[name] for name in node.input[:2] if name in tensors]
            if node.op_type.startswith("Gather") and second and given and given[0].dims:
                rows = given[0].dims[0]
                self.table_rows[second] = min(rows, self.table_rows.get(second, rows))
            elif node.op_type == "Equal" and first and first == second:
                self.self_compared.add(first)
            elif node.op_type == "Equal" and first and given and math.prod(given[0].dims) == 1:
                if (number := stored.array(given[0])).dtype.kind == "i" and number.item() >= 0:
                    self.pad_tokens.setdefault(first, number.item())
            elif node.op_type.endswith(("LSTM", "GRU", "RNN")):
                self.lengths.update(origins[name] for name in node.input[4:5] if name in origins)
            elif node.op_type in _MOVES and first and node.output:
                origins[node.output[0]] = first


class Maker:
    """Makes inputs for a model. Those in `given` are drawn from the user's values."""

    def __init__(self, stored: Stored, given: Feed) -> None:
        self.inputs, self.given, self.uses = declared(stored.proto), given, _Uses(stored)
        self.roles = {name: self._role(name) for name in (*required(self.inputs), *given)}
        self.made_up = [name for name in self.roles if name not in given]
        shapes = [shape for name in self.roles if (shape := self.inputs[name].shape)]
        symbols = {size for shape in shapes for size in shape if isinstance(size, str)}
        self.batch_axes = (
            {symbol for symbol in symbols if "batch" in symbol.lower()}
            or symbols & {shape[0] for shape in shapes if len(shape) == 1}
            or symbols & {shape[0] for shape in shapes}
        ) - {""}
        axes = {self._axis(shape, k) for shape in shapes for k in range(len(shape))}
        self.has_batch, self.has_length = "batch" in axes, "length" in axes

    def _role(self, name: str) -> Role:
        dtype, shape, _ = self.inputs[name]
        rank, word = len(shape or ()), name.lower()
        if dtype is None or dtype.kind in "Oc":
            return "unknown"
        if dtype.kind == "b":
            return "flag" if shape in ((), (1,)) else "mask"
        if is_float(dtype):
            return "mask" if "mask" in word and rank >= 2 else "floats"
        if name in self.uses.lengths or (rank == 1 and "len" in word):
            return "lengths"
        if rank and "position" in word:
            return "positions"
        if name in self.uses.table_rows or (rank and word.endswith("input_ids")):
            return "tokens"
        if name in self.uses.self_compared:
            return "documents"
        return "mask" if rank == 2 or (rank > 2 and "mask" in word) else "unknown"

    def _axis(self, shape: tuple[int | str, ...], index: int) -> str:
        size = shape[index]
        if isinstance(size, int):
            return "fixed"
        if size in self.batch_axes or (not size and index == 0):
            return "batch"
        return "past" if size.startswith("past") and "+" not in size else "length"

    def _shape(self, name: str, form: Form) -> list[int]:
        shape = self.inputs[name].shape
        if shape is None:
            return list(self.given[name].shape) if name in self.given else []
        sizes = {"batch": form.batch, "length": form.length, "past": 0}
        return [
            s if isinstance(s, int) else sizes[self._axis(shape, k)] for k, s in enumerate(shape)
        ]

    def _drawn(self, name: str, shape: list[int], random: np.random.Generator) -> NDArray[Any]:
        """The user's values in a new order, since a repeated row would hide a window."""
        array = self.given[name]
        if array.ndim != len(shape) or not array.size:
            return array
        for axis, size in enumerate(shape):
            if size != array.shape[axis]:
                array = array.take(random.integers(array.shape[axis], size=size), axis)
        return array

    @staticmethod
    def _real(shape: list[int], form: Form) -> NDArray[np.bool_]:
        """Which positions along the last axis are no padding. Each row has its own length."""
        length, rows = shape[-1], shape[0] if len(shape) > 1 else 1
        shares = np.resize([2 / 3, 1, 1 / 4], rows) if form.padding else np.ones(rows)
        counts = np.ceil(shares * length).reshape(-1, *[1] * (len(shape) - 1))
        real = np.arange(length) < counts
        return np.broadcast_to(real[..., ::-1] if form.padding == "left" else real, shape)

    def _values(self, name: str, shape: list[int], form: Form) -> NDArray[Any]:
        role, random = self.roles[name], np.random.default_rng([*name.encode()])
        drawn = self._drawn(name, shape, random) if name in self.given else None
        match role:
            case "floats":
                floats = random.standard_normal(shape) if drawn is None else drawn
                return np.asarray(floats * form.scale)
            case "tokens":
                count = self.uses.table_rows.get(name, 100)
                tokens = random.integers(max(count, 1), size=shape) if drawn is None else drawn
                pad = self.uses.pad_tokens.get(name, 0)
                return np.where(self._real(shape, form), tokens, pad) if shape else tokens
            case "positions":
                return np.broadcast_to(np.arange(shape[-1]), shape)
            case "documents" if shape:
                return self._real(shape, form) * (1 + 3 * np.arange(shape[-1]) // max(shape[-1], 1))
            case "mask" if shape and (drawn is None or np.isin(drawn, (0, 1)).all()):
                return self._real(shape, form)
            case "mask" if shape and drawn is not None and drawn.max() <= 0:
                return np.where(self._real(shape, form), 0, drawn.min())
            case "lengths" if self.has_length:
                return np.asarray(self._real([*shape, form.length], form).sum(-1))
            case "flag" if drawn is None:
                return np.full(shape, form.flags)
        return np.ones(shape) if drawn is None else drawn

    def _make(self, name: str, form: Form) -> NDArray[Any]:
        dtype, shape = self.inputs[name].dtype, self._shape(name, form)
        if name in self.given and (dtype is None or dtype.kind == "O"):
            return self.given[name]
        if dtype is None or dtype.kind == "O" or math.prod(shape) > form.largest:
            raise RuntimeRefusal(f"nothing can be made up for {name}")
        with np.errstate(over="ignore"):
            return np.array(self._values(name, shape, form), dtype, order="C")

    def feed(self, form: Form) -> Feed:
        return {name: self._make(name, form) for name in self.roles}

    def _form_of(self, given: Feed) -> Form:
        sizes = {
            self._axis(shape, k): array.shape[k]
            for name, array in given.items()
            if len(shape := self.inputs[name].shape or ()) == array.ndim
            for k in range(array.ndim)
        }
        return Form(sizes.get("batch", 1), sizes.get("length", _SHORT))

    def completed(self, given: Feed) -> Feed:
        """With made-up arrays of the same sizes for the inputs that it lacks."""
        return {name: self._make(name, self._form_of(given)) for name in self.made_up} | given

    def trials(self) -> Iterator[Trial]:
        """Besides the given inputs, or a short row."""
        roles = set(self.roles.values())
        usual = list(dict.fromkeys([Form(batch=3), Form(), self._form_of(self.given)]))
        is_masked = bool(roles & {"mask", "documents", "lengths"})
        can_pad = is_masked or any(self.roles.get(n) == "tokens" for n in self.uses.pad_tokens)
        if can_pad:
            for side in ("right", "left"):
                forms = [replace(form, padding=side) for form in usual]
                yield Trial(f"padding on the {side}", forms, is_vital=is_masked)
        if self.has_length:
            padding: Literal["right"] | None = "right" if can_pad else None
            forms = [
                Form(batch, length, padding, largest=_LARGEST_LONG)
                for length in _LONG
                for batch in (2, 1)
            ]
            yield Trial("a long row", forms)
        elif self.has_batch:
            yield Trial(
                "many rows", [Form(batch, largest=_LARGEST_LONG // 4) for batch in (*_LONG, 3)]
            )
        if "floats" in roles:
            yield Trial("large values", [replace(f, scale=s) for s in (1000, 30) for f in usual])
        if any(self.roles[name] == "flag" for name in self.made_up):
            yield Trial("true flags", [replace(form, flags=True) for form in usual], is_vital=True)
