"""The PyTorch extension, on the host model. `make test-ascend-torch` builds it and runs these."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import npu_model

LIBRARY = os.environ["ONEPASS_NPU_MODEL"]
npu_model.load(LIBRARY)
ops = torch.ops.onepass
launch = torch.ops.ascend_ops.bias_gate_gelu


def noise(*shape, dtype=torch.float16, scale=1.0):
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))).to(
        dtype
    )


def on_npu(operator, *arguments, **options):
    moved = [each.npu() if isinstance(each, torch.Tensor) else each for each in arguments]
    results = operator(*moved, **options)
    results = results if isinstance(results, tuple) else (results,)
    assert {each.device.type for each in results} == {"npu"}
    return [each.cpu() for each in results]


def agrees_with_the_cpu(operator, *arguments, atol=2e-3, **options):
    expected = operator(*arguments, **options)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for actual, wanted in zip(on_npu(operator, *arguments, **options), expected, strict=True):
        assert actual.shape == wanted.shape
        if wanted.numel() > 0:
            tolerance = atol if wanted.is_floating_point() else 1
            torch.testing.assert_close(actual, wanted, atol=tolerance, rtol=2e-3)


def test_the_launch_call_is_pytorchs_tanh_gelu():
    x, bias = noise(8, 256), noise(256)
    out = torch.empty(8, 128, dtype=torch.float16, device="npu")
    launch(40, x.npu(), bias.npu(), out, 8, 256)
    gate, up = (x.float() + bias.float()).chunk(2, dim=-1)
    expected = functional.gelu(gate, approximate="tanh") * up
    assert (out.cpu().float() - expected).abs().max() < 1e-2


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"x": noise(8, 256)}, ValueError, "must be on an NPU, got cpu"),
        ({"bias": noise(256)}, ValueError, "bias must be on npu:0, got cpu"),
        ({"x": noise(8, 256).double().npu()}, TypeError, "x has the unsupported type Double"),
        ({"x": noise(256, 8).t().npu()}, ValueError, "x must be dense and row-major"),
        ({"out": noise(8, 128).float().npu()}, TypeError, "out must be float16, got float32"),
        ({"out": noise(8, 256).npu()}, ValueError, r"out must be \[rows, width / 2\]"),
        ({"bias": noise(128).npu()}, ValueError, "bias must"),
        ({"rows": 9}, ValueError, r"x must be \[rows, width\] = \[9, 256\]"),
        ({"block_dim": 0}, ValueError, "block_dim must be from 1"),
    ],
)
def test_the_launch_call_refuses(change, error, text):
    tensors = {"x": noise(8, 256).npu(), "bias": noise(256).npu(), "out": noise(8, 128).npu()}
    with pytest.raises(error, match=text):
        launch(**{"block_dim": 40, **tensors, "rows": 8, "width": 256} | change)


def test_bias_gate_gelu():
    agrees_with_the_cpu(ops.bias_gate_gelu, noise(3, 5, 70), noise(70))


@pytest.mark.parametrize("row", [(90,), (3, 30), (40000,)])
def test_add_rms_norm_dynamic_quant(row):
    x, gamma = noise(2, *row), noise(*row)
    agrees_with_the_cpu(ops.add_rms_norm_dynamic_quant, x, x.flip(0), gamma, gamma.abs())
    mask = [False, True, False, False]
    agrees_with_the_cpu(ops.add_rms_norm_dynamic_quant, x, None, gamma, output_mask=mask)


@pytest.mark.parametrize("operator", [ops.layer_norm, ops.layer_norm_with_stats])
def test_layer_norm(operator):
    agrees_with_the_cpu(operator, noise(4, 3, 33), noise(3, 33), axis=1, dtype=torch.float32)


@pytest.mark.parametrize("operator", [ops.group_norm, ops.group_norm_with_stats])
def test_group_norm(operator):
    agrees_with_the_cpu(operator, noise(2, 6, 5, 5), 3, noise(6), activation="silu")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_dynamic_rnn_v2(quantize):
    weights = noise(10, 48, scale=0.3), noise(12, 48, scale=0.3), noise(48)
    arguments = noise(6, 3, 10), *weights, torch.tensor([6, 0, 4]), noise(1, 3, 12)
    options = {"direction": "REDIRECTIONAL", "quantize": quantize, "return_gates": True}
    agrees_with_the_cpu(ops.dynamic_rnn_v2, *arguments, atol=2e-2 if quantize else 2e-3, **options)


def test_what_a_kernel_lacks_is_refused_by_name():
    with pytest.raises(ValueError, match="must be int8 or int4 on the ascend910b"):
        on_npu(ops.add_rms_norm_dynamic_quant, noise(2, 8), None, noise(8), dst_type="float8_e5m2")


def test_loading_says_that_it_is_a_model():
    program = f"import npu_model; npu_model.load({LIBRARY!r})"
    loaded = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parent, capture_output=True, check=True
    )
    assert b"is a model of an Atlas A2" in loaded.stderr
