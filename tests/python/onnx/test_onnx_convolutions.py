"""Conv nodes in int8, and attention's integer products."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import onepass.onnx
from helpers import normal
from onnx_graphs import ATTENTION, LAYER, PADDING, batch, graph
from onnx_helpers import model_of, relative_error, session

DATA = Path(__file__).parents[1] / "data"
GELU = "s = Div(c, root) e = Erf(s) p = Add(e, one) m = Mul(c, p) y = Mul(m, half)"


def convolution(body, x, weight, outputs="y"):
    sizes = ", ".join(["B", str(x[1]), *"HW"[: len(x) - 2]])
    constants = {"w": normal(weight, seed=1) / 20, "b": normal(weight[0], seed=2)}
    constants |= {"root": 2**0.5, "one": 1.0, "half": 0.5, "f": normal((8, weight[0], 3, 3))}
    model = model_of(f"(float[{sizes}] x) => ()", body, **constants)
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split()))
    return model, {"x": normal(x)}


def assert_near(int8, model, feed):
    for found, right in zip(*(session(m).run(None, feed) for m in (int8, model)), strict=True):
        assert relative_error(found, right) < 0.02


@pytest.mark.parametrize("calibrates", [False, True])
@pytest.mark.parametrize(
    ("attributes", "x", "weight"),
    [
        ("<strides=[2], pads=[3, 0]>", (2, 128, 57), (160, 128, 3)),
        ('<dilations=[3], auto_pad="VALID">', (1, 64, 30), (200, 64, 4)),
        ("<strides=[4, 5], pads=[1, 2, 0, 3]>", (2, 16, 15, 20), (200, 16, 4, 5)),
        ('<strides=[2, 2], auto_pad="SAME_UPPER">', (2, 200, 5, 6), (200, 200, 1, 1)),
    ],
)
def test_it_agrees_with_float_and_takes_its_activation(attributes, x, weight, calibrates):
    model, feed = convolution(f"c = Conv{attributes}(x, w, b) {GELU}", x, weight)
    int8, report = onepass.onnx.quantize(model, calibration=[feed] if calibrates else None)
    assert [node.op_type for node in int8.graph.node] == ["QuantizedConv"]
    assert bool(report.errors) == calibrates
    assert_near(int8, model, feed)


def test_a_result_that_something_else_reads_keeps_its_activation_apart():
    model, feed = convolution(f"c = Conv(x, w) {GELU}", (1, 128, 9), (160, 128, 3), "y c")
    int8, report = onepass.onnx.quantize(model)
    assert [entry.detail for entry in report.quantized] == ["in a QuantizedConv"]
    assert_near(int8, model, feed)


@pytest.mark.parametrize(
    ("body", "x", "weight", "options", "reason"),
    [
        ("y = Conv<group=2>(x, w)", (1, 256, 9), (256, 128, 3), {}, "groups"),
        ('y = Conv<auto_pad="SAME_LOWER">(x, w)', (1, 128, 9), (160, 128, 4), {}, "automatic"),
        ("y = Conv(x, w)", (1, 128, 9), (160, 128, 3), {"skip": ["w"]}, "skip"),
        ("c = Conv(x, w) a = Abs(c) y = Log(a)", (1, 128, 9), (160, 128, 3), {}, "a Log reads"),
        ("c = Conv(x, w) y = Conv(c, f)", (1, 200, 5, 5), (200, 200, 1, 1), {}, "layout"),
    ],
)
def test_the_others_stay_in_float_with_a_reason(body, x, weight, options, reason):
    _, report = onepass.onnx.quantize(convolution(body, x, weight)[0], **options)
    assert not report.quantized
    assert reason in report.left_in_float[0].detail


def test_sample_inputs_that_int8_would_ruin_keep_it_in_float():
    model, feed = convolution("y = Conv(x, w)", (1, 128, 50), (160, 128, 3))
    _, report = onepass.onnx.quantize(model, calibration=[{"x": feed["x"] + 1000}])
    assert "sample inputs" in report.left_in_float[0].detail


def test_the_file_of_version_1_runs():
    sample = safetensors.numpy.load_file(DATA / "int8_convolution_v1.safetensors")
    (y,) = session(onnx.load(DATA / "int8_convolution_v1.onnx")).run(None, {"x": sample["x"]})
    assert relative_error(y, np.maximum(sample["y"], 0)) < 0.02


def test_only_an_attention_among_int8_layers_gets_integer_products():
    model = graph(f"{PADDING} {ATTENTION} {LAYER}", "h", split=[0, 0, -1, 8])

    def is_on(changed):
        (node,) = (node for node in changed.graph.node if node.op_type == "Attention")
        return any(attribute.name == "quantize" and attribute.i for attribute in node.attribute)

    int8, _ = onepass.onnx.quantize(model)
    assert is_on(int8)
    assert_near(int8, model, batch(200))
    assert not is_on(onepass.onnx.quantize(model, skip=["w?"])[0])
    assert not is_on(onepass.onnx.fuse(model, skip_padding=True)[0])


def test_the_report_tells_where_the_floats_are():
    model, _ = convolution("y = Conv(x, w, b)", (1, 64, 8, 8), (64, 64, 3, 3))
    assert "are floats in Conv. Try a static int8 engine" in str(onepass.onnx.quantize(model)[1])
