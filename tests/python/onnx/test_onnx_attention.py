"""Attention nodes, and encoders that run on their real tokens alone."""

import collections
import functools
import io

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn

import onepass.onnx
from onepass._cli import main
from onnx_helpers import relative_error, session
from tiny_models import TEXT

pytestmark = pytest.mark.filterwarnings("ignore")

MASK = np.array(
    [[1] * 9, [1] * 4 + [0] * 5, [0] * 6 + [1] * 3, [1, 1, 0, 0, 1, 0, 1, 1, 0], [0] * 9]
)
REAL = MASK == 1
INPUTS = {"ids": np.random.default_rng(0).integers(3, 99, MASK.shape), "mask": MASK}


class Encoder(nn.Module):
    def __init__(self, name, implementation, extra):
        super().__init__()
        kind = getattr(transformers, f"{name}Model")
        self.model, self.extra = (
            kind(kind.config_class(**TEXT, attn_implementation=implementation)),
            extra,
        )

    def forward(self, ids, mask):
        if self.extra == "window":
            places = torch.arange(ids.shape[1])
            mask = mask.bool()[:, None, None] & ((places[:, None] - places).abs() < 20)
        if self.extra in ("hidden_states", "attentions"):
            results = self.model(ids, mask, **{f"output_{self.extra}": True})
            return results[0], results[self.extra][-2]
        return self.model(ids, mask)[0]


@functools.cache
def exported(name, implementation="eager", opset=17, dynamo=False, extra=None):
    torch.manual_seed(0)
    module = Encoder(name, implementation, extra).eval()
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    arguments = tuple(map(torch.from_numpy, INPUTS.values()))
    options = {"opset_version": opset, "input_names": list(INPUTS), "dynamo": dynamo}
    if dynamo:
        shapes = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)] * 2
        return torch.onnx.export(
            module, arguments, dynamic_shapes=shapes, verbose=False, **options
        ).model_proto
    axes = {name: {0: "B", 1: "T"} for name in INPUTS}
    torch.onnx.export(module, arguments, file := io.BytesIO(), dynamic_axes=axes, **options)
    return onnx.load_model_from_string(file.getvalue())


@pytest.mark.parametrize(
    "export",
    [
        ("Bert", "eager", 11),
        ("Bert", "sdpa"),
        ("Bert", "sdpa", 18, True),
        ("Bert", "sdpa", 23, True),
        ("Bert", "eager", 17, False, "hidden_states"),
        ("Roberta",),
        ("DistilBert",),
        ("MPNet",),
    ],
    ids=str,
)
def test_an_encoder_runs_on_its_real_tokens(export):
    model = exported(*export)
    expected = session(model).run(None, INPUTS)
    for (result, report), tolerance in (
        (onepass.onnx.fuse(model, skip_padding=True), 1e-5),
        (onepass.onnx.quantize(model), 0.03),
    ):
        assert not [entry for entry in report.skipped if entry.kind == "Attention"]
        counts = collections.Counter(node.op_type for node in result.graph.node)
        assert (counts["Attention"], counts["Softmax"], counts["Pad"]) == (2, 0, len(expected))
        running = session(result)
        for found, right in zip(running.run(None, INPUTS), expected, strict=True):
            assert relative_error(found[REAL], right[REAL]) < tolerance
            assert not found[~REAL].any()
        assert not running.run(None, INPUTS | {"mask": MASK * 0})[0].any()
    alone = running.run(None, {name: array[1:2, :4] for name, array in INPUTS.items()})[0]
    assert np.array_equal(alone[0], running.run(None, INPUTS)[0][1, :4])


@pytest.mark.parametrize(
    ("export", "reason"),
    [
        (("Bert", "eager", 17, False, "attentions"), "also used elsewhere"),
        (("Bert", "sdpa", 17, False, "window"), "more than attention with a padding mask"),
    ],
)
def test_what_cannot_be_packed_is_left_with_the_reason(export, reason):
    model = exported(*export)
    result, report = onepass.onnx.fuse(model, skip_padding=True)
    assert reason in next(entry.detail for entry in report.skipped if entry.kind == "Attention")
    found, expected = (session(each).run(None, INPUTS)[0] for each in (result, model))
    assert relative_error(found[REAL], expected[REAL]) < 1e-5


def test_padding_can_be_kept():
    model = exported("Bert", "sdpa")
    result, _ = onepass.onnx.quantize(model, skip_padding=False)
    found, expected = (session(each).run(None, INPUTS)[0] for each in (result, model))
    assert relative_error(found[:4], expected[:4]) < 0.03


@pytest.mark.parametrize("command", [["quantize"], ["fuse", "--skip-padding"]])
def test_check_compares_the_real_tokens(command, tmp_path, capsys):
    onnx.save(exported("Bert", "sdpa"), tmp_path / "in.onnx")
    np.savez(tmp_path / "inputs.npz", **INPUTS)
    files = [f"{tmp_path}/{name}" for name in ("in.onnx", "out.onnx", "inputs.npz")]
    assert not main([*command, *files[:2], "--check", "--inputs", files[2]])
    assert "on the real tokens alone" in capsys.readouterr().out
