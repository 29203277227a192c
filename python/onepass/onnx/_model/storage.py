"""Reading and writing model files, with or without external data."""

import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import uses_external_data

from onepass import _files

PREFIX = "onepass_"
"""Of every name that we add to a model."""
LARGEST_INLINE = 2**31 - 2**27
"""What a model can hold in its own file, with room for its nodes."""
_SMALLEST_EXTERNAL = 1024
"""Shape inference cannot read external data, so small tensors stay in the model."""
_ALIGNMENT = 64


def nodes_in(owner: Any) -> Iterator[Any]:
    """Of a graph or a function, and of all its subgraphs."""
    for node in owner.node:
        yield node
        for graph in _graphs_of(node):
            yield from nodes_in(graph)


def _graphs_of(node: Any) -> list[Any]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def graphs_in(model: onnx.ModelProto) -> Iterator[Any]:
    yield model.graph
    for owner in (model.graph, *model.functions):
        for node in nodes_in(owner):
            yield from _graphs_of(node)


def bytes_of(data_type: int, count: int) -> int:
    """Strings, and types that ONNX does not know, count as a byte each."""
    try:
        return (count * ir.DataType(data_type).bitwidth + 7) // 8
    except (TypeError, ValueError):
        return count


def is_ours(tensor: Any) -> bool:
    return str(tensor.name).startswith(PREFIX)


class _Extent(NamedTuple):
    location: str
    offset: int
    length: int


@dataclass
class Stored:
    """A model, and where its external data is."""

    proto: onnx.ModelProto
    label: str
    """What messages call it."""
    path: Path | None = None

    def __post_init__(self) -> None:
        if not (self.proto.ir_version and self.proto.graph.output and self.proto.opset_import):
            raise ValueError(f"{self.label} is not a whole ONNX model")

    def copy(self) -> "Stored":
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return Stored(proto, self.label, self.path)

    def nodes(self) -> Iterator[Any]:
        for owner in (self.proto.graph, *self.proto.functions):
            yield from nodes_in(owner)

    def tensors(self) -> list[Any]:
        """All of them, wherever they are."""
        graphs = list(graphs_in(self.proto))
        dense = [tensor for graph in graphs for tensor in graph.initializer]
        sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
        defaults = (a for function in self.proto.functions for a in function.attribute_proto)
        for a in itertools.chain(defaults, (a for node in self.nodes() for a in node.attribute)):
            dense += [a.t] if a.HasField("t") else a.tensors
            sparse += [a.sparse_tensor] if a.HasField("sparse_tensor") else a.sparse_tensors
        return dense + [part for tensor in sparse for part in (tensor.values, tensor.indices)]

    def weight_bytes(self, *, external: bool = True) -> int:
        """What the tensors take. Data that several of them share counts once."""
        tensors = self.tensors()
        extents = {self._extent(t) for t in tensors if external and uses_external_data(t)}
        inline = (t for t in tensors if not uses_external_data(t))
        return sum(e.length for e in extents) + sum(
            bytes_of(t.data_type, math.prod(t.dims)) for t in inline
        )

    def data_files(self) -> set[Path]:
        locations = {self._extent(t).location for t in self.tensors() if uses_external_data(t)}
        return set(map(self._file, locations))

    def _extent(self, tensor: Any) -> _Extent:
        entries = {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}
        length, offset = bytes_of(tensor.data_type, math.prod(tensor.dims)), entries.get("offset")
        if not (offset or "0").isdecimal() or entries.get("length", "0") not in ("0", f"{length}"):
            raise ValueError(f"{self.label} has a wrong offset or length for {tensor.name}")
        return _Extent(entries.get("location", ""), int(offset or 0), length)

    def _file(self, location: str) -> Path:
        """As in ONNX Runtime, it must be beside the model or beside what the model links to."""
        if self.path is None:
            raise ValueError(f"{self.label} has external data that is not loaded: pass its path")
        file = Path(os.path.realpath(self.path.parent / location))
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if os.path.isabs(location) or not any(map(file.is_relative_to, folders)):
            raise ValueError(f"{self.label} has weights in {location}, outside its folder")
        return file

    def _read(self, extent: _Extent) -> bytes:
        with self._file(extent.location).open("rb") as file:
            file.seek(extent.offset)
            return file.read(extent.length)

    def array(self, tensor: Any) -> Any:
        """Its numbers. They are None if they are external, and the model has no path."""
        if uses_external_data(tensor):
            if self.path is None:
                return None
            data = self._read(self._extent(tensor))
            tensor = onnx.TensorProto(
                name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data
            )
        try:
            return np.asarray(onnx.numpy_helper.to_array(tensor))
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"the tensor {tensor.name} of {self.label} is damaged") from error

    def check_tensors(self) -> None:
        """That each has the data that its shape promises, so that shapes can be trusted."""
        for tensor in self.tensors():
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"the tensor {tensor.name} of {self.label} has a negative size")
            if not uses_external_data(tensor):
                # No element takes less than two bits.
                if math.prod(tensor.dims) > 4096 and math.prod(tensor.dims) > 4 * tensor.ByteSize():
                    raise ValueError(f"the tensor {tensor.name} of {self.label} is cut short")
            elif self.path is not None:
                location, offset, length = self._extent(tensor)
                file = self._file(location)
                if not file.is_file() or file.stat().st_size < offset + length:
                    named = self.path.parent / location
                    raise ValueError(
                        f"{named}, which holds weights of {self.label}, is missing or cut short"
                    )

    def inline(self) -> None:
        """Reads all external data into the model."""
        for tensor in filter(uses_external_data, self.tensors() if self.path else ()):
            tensor.raw_data = self._read(self._extent(tensor))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")

    def write(self, path: Path, data: str, split: bool = False) -> None:
        """Uses up the model. Its data file is named `data`. With `split`, new weights go there."""
        tensors = self.tensors()
        if self.weight_bytes(external=False) <= LARGEST_INLINE:
            tensors = [t for t in tensors if uses_external_data(t) or (split and is_ours(t))]
        if tensors:
            with path.with_name(data).open("wb") as file:
                self._move_out(tensors, file, data)
        path.write_bytes(self.proto.SerializeToString())

    def _move_out(self, tensors: list[Any], file: Any, location: str) -> None:
        offsets: dict[_Extent, int] = {}
        for tensor in tensors:
            old = self._extent(tensor) if uses_external_data(tensor) else None
            length = old.length if old else len(data := tensor.raw_data)
            if not old and length < _SMALLEST_EXTERNAL:
                continue
            if old is None or (offset := offsets.get(old)) is None:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offset = file.tell()
                file.write(self._read(old) if old else data)
            if old:
                offsets[old] = offset
            tensor.ClearField("raw_data")
            tensor.ClearField("external_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", location), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))


def load(path: Path) -> Stored:
    """External data stays in its files until it is needed."""
    if path.exists() and not (path.is_file() or path.is_fifo()):
        raise ValueError(f"{path} is not a file")
    data = path.read_bytes()
    try:
        proto = onnx.load_model_from_string(data)
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is not an ONNX model, or is cut short") from error
    return Stored(proto, str(path), path)


def given(caller: str, model: object) -> Stored:
    """A copy of a `ModelProto`, or the model in a file."""
    if isinstance(model, onnx.ModelProto):
        return Stored(model, f"{caller}: model").copy()
    if isinstance(model, str | os.PathLike):
        return load(Path(model))
    raise TypeError(f"{caller}: model must be a ModelProto or a path, got {type(model).__name__}")


@contextmanager
def temporary(stored: Stored) -> Iterator[Path]:
    """A file of the model, which is used up."""
    with tempfile.TemporaryDirectory() as folder:
        stored.write(Path(folder, "model.onnx"), "model.data")
        yield Path(folder, "model.onnx")


def save(stored: Stored, path: Path, approve: Callable[[Path], None], split: bool) -> None:
    """Replaces `path` at once, unless `approve` raises for the draft.

    Its data file gets a new name, so an older model stays whole.
    """
    names = (f"{path.name}{f'.{n}' * (n > 0)}.data" for n in itertools.count())
    data = next(name for name in names if not os.path.lexists(path.with_name(name)))
    with tempfile.TemporaryDirectory(prefix=".onepass", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        stored.write(draft, data, split)
        approve(draft)
        has_data = draft.with_name(data).exists()
        try:
            if has_data:
                _files.copy_permissions(path, draft.with_name(data))
                _files.replace(draft.with_name(data), path.with_name(data))
            _files.replace(draft, path)
        finally:
            if has_data and draft.exists() and not draft.with_name(data).exists():
                path.with_name(data).unlink()  # The model that reads it did not follow.
