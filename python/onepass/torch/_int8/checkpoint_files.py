"""Reads what a checkpoint's safetensors files say about themselves."""

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import safetensors
import torch
from torch import Tensor

from onepass.torch._checkpoints import METHOD
from onepass.torch._int8.matrix import page_out

_BYTES_AT_ONCE = 8 << 20
_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}


def checksum(tensors: Iterator[tuple[str, Tensor]]) -> int:
    """Of names, shapes and values, in any order. It leaves none of a mapped file resident."""
    total = 0
    for name, tensor in tensors:
        own = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        for part in tensor.detach().reshape(-1).view(torch.uint8).split(_BYTES_AT_ONCE):
            own = zlib.crc32(part.numpy().data, own)
        total += own
    return total % 2**32


def _read(files: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118 - it is no mapping
                yield name, (tensor := opened.get_tensor(name))
                page_out(tensor)


def contents_of(files: Sequence[str]) -> dict[str, Any]:
    """What was noted on saving, once the files have been found whole."""
    where = files[0] if files else "the state"
    try:
        with safetensors.safe_open(files[0], "pt") as opened:
            contents: dict[str, Any] = json.loads(opened.metadata()[METHOD])
        is_whole = contents["checksum"] == checksum(_read(files))
    except safetensors.SafetensorError as error:
        raise ValueError(f"onepass: the checkpoint at {where} is damaged: {error}") from error
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"onepass: {where} lacks the metadata that save_pretrained writes for an int8 model. "
            "Save it again, or if it holds floats, remove quantization_config from config.json."
        ) from error
    if not is_whole:
        raise ValueError(
            f"onepass: the checkpoint at {where} is damaged: its tensors are not those that were "
            "saved. Copy or save it again."
        )
    return contents


def narrow_type(files: Sequence[str]) -> torch.dtype | None:
    """The type of a float checkpoint's matrices, if they all have the same 16 bits."""
    kinds = set()
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            parts = map(opened.get_slice, opened.keys())
            kinds |= {
                p.get_dtype() for p in parts if len(p.get_shape()) == 2 and "F" in p.get_dtype()
            }
    return _NARROW.get(kinds.pop()) if len(kinds) == 1 else None


def are_floats(files: Sequence[str]) -> bool:
    """Whether a float model wrote them. It may share its config or its folder with an int8 one."""
    try:
        for file in files:
            with safetensors.safe_open(file, "pt") as opened:
                types = {opened.get_slice(name).get_dtype() for name in opened.keys()}  # noqa: SIM118
                if METHOD in (opened.metadata() or {}) or types & {"I8", "U8"}:
                    return False
    except safetensors.SafetensorError as error:
        raise ValueError(f"onepass: the checkpoint at {file} is damaged: {error}") from error
    return bool(files)
