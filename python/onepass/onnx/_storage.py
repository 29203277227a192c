"""Reading and writing model files, with or without external data."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

_LARGEST_INLINE = 2**31 - 2**27
"""What a model can hold in its own file, with room for its nodes."""


def parse(proto: onnx.ModelProto, source: object) -> ir.Model:
    """The model shares its tensors with `proto`, and renames them there."""
    if not proto.ir_version or not proto.graph.output or not proto.opset_import:
        raise ValueError(f"{source} is not a whole ONNX model")
    try:
        return ir.serde.deserialize_model(proto)
    except Exception as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise ValueError(f"{source} is not a valid ONNX model: {cause}") from error


def _tensors(model: ir.Model) -> Iterator[Any]:
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values())
        for node in graph:
            yield from (
                a.value for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR
            )


def load(path: Path) -> ir.Model:
    """External data stays in its files until it is needed."""
    data = path.read_bytes()
    try:
        proto = onnx.load_model_from_string(data)
    except Exception as error:
        raise ValueError(f"{path} is not an ONNX model, or is cut short") from error
    model = parse(proto, path)
    ir.external_data.set_base_dir(model.graph, path.absolute().parent)
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            file = Path(tensor.path)
            if not file.is_file() or file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
                raise ValueError(f"{file}, which holds weights of {path}, is missing or cut short")
    return model


def save(model: ir.Model, path: Path) -> None:
    """Replaces `path` at once. Its data file gets a new name, so an older model stays whole."""
    is_large = sum(tensor.nbytes for tensor in _tensors(model)) > _LARGEST_INLINE
    names = (f"{path.name}{f'.{n}' * (n > 0)}.data" for n in itertools.count())
    data = next(name for name in names if not os.path.lexists(path.with_name(name)))
    with tempfile.TemporaryDirectory(prefix=".onepass", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        is_split = is_large or any(isinstance(t, ir.ExternalTensor) for t in _tensors(model))
        ir.save(model, draft, "protobuf", data if is_split else None)
        if draft.with_name(data).exists():
            draft.with_name(data).replace(path.with_name(data))
        draft.replace(path)
