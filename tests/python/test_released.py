"""What has been released keeps working: signatures, schemas, flags and stored files."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

from released_api import describe

DATA = Path(__file__).with_name("data")
RELEASED = json.loads((DATA / "api_0.1.0.json").read_text())
STORED = {
    "attention_float_v1.pickle": "d4ecbb8a299eea59",
    "attention_float_v1.safetensors": "100ec215652acfa9",
    "attention_int8_v1.pickle": "d62371a492ca152b",
    "attention_int8_v1.safetensors": "5f1348a922963671",
    "fused_v1.onnx": "030904802e9d01f0",
    "int8_modules_v1.pickle": "a3ce7fa3b21bbafd",
    "int8_state_v1.safetensors": "be1f5baea794080c",
    "modules_v1.pickle": "2a51e225f28be0c0",
    "quantized_v1.onnx": "cce33a8cf843fe7f",
    "unfused_v1.onnx": "7147b67eeb101dbb",
    "unquantized_v1.onnx": "8e016a94d380d6fc",
}
"""Other tests open these. They stand for what users have saved, so they are never made again."""


def _by_position(parameters):
    return [each for each in parameters if not each.startswith("KEYWORD_ONLY")]


def _accepts(now, then):
    """A parameter may gain a default, and one of a schema may become optional."""
    plain = now.partition("=")[0]
    return then in (now, plain) or (
        plain.startswith("Optional[") and then == plain[9:].replace("]", "", 1)
    )


def test_every_released_call_is_still_valid():
    present = describe()
    for name, then in RELEASED.items():
        now = present[name]
        old, new = _by_position(then), _by_position(now)
        assert len(new) >= len(old), name
        assert all(map(_accepts, new, old)), name
        # A drop-in module has its stock class's signature, which was shorter in older PyTorch.
        is_theirs = name.startswith("onepass.torch.nn.") and torch.__version__ < "2.16"
        assert is_theirs or set(then) - set(old) <= set(now), name
        added = [*new[len(old) :], *(set(now) - set(new) - set(then))]
        assert all("=" in each for each in added), name


@pytest.mark.parametrize("name", STORED)
def test_a_stored_sample_is_unchanged(name):
    assert hashlib.sha256((DATA / name).read_bytes()).hexdigest()[:16] == STORED[name]
