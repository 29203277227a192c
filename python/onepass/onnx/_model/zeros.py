"""A model's record of the outputs that have zeros at their padded positions."""

from typing import NamedTuple

import onnx
import onnx_ir as ir

_KEY = "ai.onepass zeros in "


class Promise(NamedTuple):
    real: str
    """The name of a `[B, S]` value that is false where the output has zeros."""
    axes: tuple[int, ...]
    """Those of the batch and of the length in the output. They may be one."""


def promise(model: onnx.ModelProto, output: str, real: ir.Value, axes: tuple[int, ...]) -> None:
    key = _KEY + output
    entry = next((each for each in model.metadata_props if each.key == key), None)
    (entry or model.metadata_props.add(key=key)).value = f"{axes[0]} {axes[1]} {real.name}"


def promises(model: onnx.ModelProto) -> dict[str, Promise]:
    """By output."""
    entries = {entry.key: entry.value.split(" ", 2) for entry in model.metadata_props}
    found = {out.name: entries.get(_KEY + out.name, ()) for out in model.graph.output}
    return {
        name: Promise(words[2], (int(words[0]), int(words[1])))
        for name, words in found.items()
        if len(words) == 3 and words[0].isdecimal() and words[1].isdecimal()
    }
