"""onepass.onnx.quantize and `onepass quantize`, on graphs that show one thing each."""

import logging
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import onepass.onnx
from helpers import assert_same_bits, normal
from onepass import _timing
from onepass._cli import main
from onepass.onnx._model.storage import Stored
from onnx_helpers import model_of, random_inputs, relative_error, session

ROWS = "(float[N, 40] x) => (float[N, 40] y)"
WEIGHTS = {name: normal((40, 40), seed=ord(name)) / 6 for name in "uvw"} | {
    "wide": normal((40, 80), seed=1) / 6,
    "b": normal(40, seed=2),
    "two": 2.0,
}


def graph(body, signature=ROWS, opset=20, **more):
    words = set(body.replace(",", " ").replace(")", " ").replace("(", " ").split())
    return model_of(
        signature, body, opset, **{k: w for k, w in WEIGHTS.items() if k in words} | more
    )


def quantized(model, inputs=None, bound=0.025, **options):
    """Compares with the original. Returns the new model and the report."""
    before = model.SerializeToString()
    result, report = onepass.onnx.quantize(model, **options)
    assert model.SerializeToString() == before
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    inputs = random_inputs(model, N=9) | (inputs or {})
    expected = session(model, optimize=False).run(None, inputs)
    for a, b in zip(session(result).run(None, inputs), expected, strict=True):
        assert a.dtype == b.dtype
        assert relative_error(a, b) < bound
    return result, report


def int8_sizes(model):
    tensors = Stored(model, "").tensors()
    return [np.prod(t.dims) for t in tensors if t.data_type == onnx.TensorProto.INT8]


@pytest.mark.parametrize(
    ("body", "nodes"),
    [
        ("y = MatMul(x, w)", "QuantizedLinear"),
        ("y = Gemm<transB=1, alpha=-0.5, beta=3.0>(x, w, b)", "QuantizedLinear"),
        ("y = Gemm<alpha=0.3>(x, w, two)", "QuantizedLinear"),
        ("t = Transpose(w) m = MatMul(x, t) y = Add(b, m)", "QuantizedLinear"),
        ("m = MatMul(x, w) s = Add(m, b) y = Div(s, two)", "QuantizedLinear"),
        ("m = MatMul(x, w) s = Mul(two, m) y = Add(s, b)", "QuantizedLinear"),
        ("m = Gemm(x, w, b) y = Add(m, b)", "QuantizedLinear Add"),
        ("m = MatMul(x, w) y = Add(x, m)", "QuantizedLinear"),
        ("m = MatMul(x, w) y = Add(m, m)", "QuantizedLinear Add"),
        ("m = MatMul(x, w) r = ReduceMax(x) y = Add(m, r)", "QuantizedLinear ReduceMax Add"),
        ("m = MatMul(x, w) y = Gelu(m)", "QuantizedLinear"),
        ("m = MatMul(x, w) r = Relu(m) y = Sub(r, m)", "QuantizedLinear Relu Sub"),
        ("m = MatMul(x, w) n = MatMul(x, v) y = Add(m, n)", "QuantizedLinearGroup Add"),
        ("m = MatMul(x, w) r = Relu(m) d = MatMul(r, v) y = Add(d, x)", "QuantizedMLP"),
        (
            "m = MatMul(x, w) r = Relu(m) d = MatMul(r, v) y = Sub(d, r)",
            "QuantizedLinear QuantizedLinear Sub",
        ),
        (
            "m = MatMul(x, w) n = MatMul(x, u) g = Gelu(n) h = Mul(m, g) y = MatMul(h, v)",
            "QuantizedMLP",
        ),
        (
            """m = MatMul(x, wide) p, q = Split<axis=-1, num_outputs=2>(m) g = Gelu(q)
            h = Mul(p, g) y = MatMul(h, v)""",
            "QuantizedMLP",
        ),
        (
            "n = LayerNormalization(x, b, b) m = MatMul(n, w) y = Sub(m, n)",
            "AddLayerNormDynamicQuant QuantizedLinear Sub",
        ),
        (
            "n = LayerNormalization(x, b) s = Shape(n) m = MatMul(n, w) y = Expand(m, s)",
            "AddLayerNormDynamicQuant Shape QuantizedLinear Expand",
        ),
    ],
)
def test_what_becomes_one_node(body, nodes):
    result, report = quantized(graph(body))
    assert sorted(node.op_type for node in result.graph.node) == sorted(nodes.split())
    assert len(report.quantized) == body.count("MatMul") + body.count("Gemm")
    assert not any(len(t.dims) == 2 and t.data_type == 1 for t in result.graph.initializer)


def test_more_than_four_layers_read_one_input():
    body = " ".join(f"m{k} = MatMul(x, w)" for k in range(5)) + " y = Sum(m0, m1, m2, m3, m4)"
    result, _ = quantized(graph(body))
    assert [n.op_type for n in result.graph.node] == [
        "QuantizedLinearGroup",
        "QuantizedLinear",
        "Sum",
    ]


@pytest.mark.parametrize("shape", [(1,), (0, 1), (2, 3, 1), (1, 1, 1, 2, 130)])
def test_any_rank_and_width(shape):
    model = model_of("(float x) => (float y)", "y = MatMul(x, w)", w=normal((shape[-1], 3)))
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.ClearField("shape")
    x = normal(shape)
    (y,) = session(onepass.onnx.quantize(model)[0]).run(None, {"x": x})
    np.testing.assert_allclose(y, x @ normal((shape[-1], 3)), atol=0.05 * shape[-1] ** 0.5)


BRANCHES = """y = If<then_branch = a () => (float[N, 40] p) { p = MatMul(x, w) },
    else_branch = c () => (float[N, 40] q) { t = Identity(w) e = Neg(x) q = MatMul(e, t) }>(flag)"""
LOOP = """y = Loop<body = step (int64 i, bool go, float[N, 40] h) => (bool on, float[N, 40] z) {
    on = Identity(go) z = MatMul(h, w) }>(count, "", x)"""


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("body", [BRANCHES, LOOP, "m = MatMul(x, w) t = Tanh(m) y = MatMul(t, w)"])
def test_shared_weights_are_stored_once(body, calibrated):
    model = graph(body, "(float[N, 40] x, bool flag) => (float[N, 40] y)", count=2)
    samples = [{"x": normal((20, 40)), "flag": np.array(flag)} for flag in (True, False)]
    for sample in samples:
        result, report = quantized(model, sample, calibration=samples if calibrated else None)
    assert int8_sizes(result) == [1600]
    assert result.ByteSize() < 0.65 * model.ByteSize()
    assert not report.notes
    (smooth,) = (t for t in Stored(result, "").tensors() if "smooth" in t.name)
    assert ({*np.abs(onnx.numpy_helper.to_array(smooth))} != {1}) == calibrated


def test_bfloat16_weights():
    body = "n = Cast<to=16>(x) m = MatMul(n, k) y = Cast<to=1>(m)"
    model, x = graph(body, k=WEIGHTS["w"].astype(ml_dtypes.bfloat16)), normal((9, 40))
    (y,) = session(onepass.onnx.quantize(model)[0]).run(None, {"x": x})
    assert relative_error(y, x.astype(np.float64) @ WEIGHTS["w"]) < 0.025


def test_rows_that_come_from_a_loop_with_constant_inputs():
    body = """r = Loop<body = step (int64 i, bool go, float[9, 40] h) => (bool on, float[9, 40] z) {
        on = Identity(go) z = Add(h, x) }>(count, "", start) y = MatMul(r, w)"""
    assert int8_sizes(quantized(graph(body, count=2, start=normal((9, 40))))[0]) == [1600]


def test_layers_in_functions():
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18, "own": 1]>
        test {ROWS} {{ y = own.layer(x, w) }}
        <domain: "own", opset_import: ["": 18]> layer (a, b) => (c) {{ c = MatMul(a, b) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS["w"], "w"))
    assert int8_sizes(quantized(model)[0]) == [1600]


def recurrent(op_type):
    rows = 32 * (4 if op_type == "LSTM" else 3)
    shapes = {"wi": (2, rows, 40), "wh": (2, rows, 32), "bias": (2, 2 * rows)}
    body = f'y = {op_type}<hidden_size=32, direction="bidirectional">(x, wi, wh, bias)'
    weights = {name: normal(shape, seed=len(name)) / 8 for name, shape in shapes.items()}
    return model_of("(float[5, N, 40] x) => (float[5, 2, N, 32] y)", body, **weights)


@pytest.mark.parametrize("op_type", ["LSTM", "GRU"])
def test_a_recurrent_layer_shrinks_to_a_quarter_and_keeps_the_bits_of_fuse(op_type):
    model = recurrent(op_type)
    inputs = random_inputs(model)
    (expected,) = session(onepass.onnx.fuse(model, "int8")[0]).run(None, inputs)
    for source in (model, onepass.onnx.fuse(model)[0]):
        result, report = quantized(source)
        assert [entry.kind for entry in report.quantized] == [op_type]
        assert 4 * sum(int8_sizes(result)) == sum(
            len(t.raw_data) for t in model.graph.initializer[:2]
        )
        assert result.ByteSize() < model.ByteSize() / 3  # With the scales and the biases.
        assert_same_bits(session(result).run(None, inputs)[0], expected)
    assert onepass.onnx.quantize(result)[0] == result


@pytest.mark.parametrize("per_channel", [False, True])
def test_onnx_runtimes_int8_lstm_is_converted(per_channel, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    model = recurrent("LSTM")
    onnx.save(model, tmp_path / "in.onnx")
    quantize_dynamic(tmp_path / "in.onnx", tmp_path / "ort.onnx", per_channel=per_channel)
    result, report = onepass.onnx.quantize(tmp_path / "ort.onnx")
    assert [entry.kind for entry in report.quantized] == ["LSTM"]
    found, expected = (session(m).run(None, random_inputs(model))[0] for m in (result, model))
    assert relative_error(found, expected) < 0.025


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, stored, step, zero, b)",
        """q, s, z = DynamicQuantizeLinear(x)
        y = com.microsoft.MatMulIntegerToFloat(q, stored, s, step, z, zero, b)""",
    ],
)
def test_onnx_runtimes_fused_int8_products_are_converted(body):
    stored = np.random.default_rng(0).integers(0, 128, (40, 40), np.uint8)
    model = graph(body, stored=stored, step=0.01, zero=np.uint8(70))
    model.opset_import.add(domain="com.microsoft", version=1)
    assert [node.op_type for node in quantized(model)[0].graph.node] == ["QuantizedLinear"]


@pytest.mark.parametrize(
    ("body", "more", "reason"),
    [
        ("y = MatMul(w, x)", {}, "its first operand"),
        ("y = Gemm<transA=1>(x, w)", {}, "transposes its input"),
        ("y = Gemm(x, w, x)", {}, "its bias is not one constant row"),
        ("t = Tanh(w) y = MatMul(x, t)", {}, "come from a Tanh"),
        ("m = MatMul(x, k) y = Squeeze(m)", {"k": normal((1, 40, 40))}, "not one matrix"),
        ("d = Cast<to=11>(x) e = Cast<to=11>(w) m = MatMul(d, e) y = Cast<to=1>(m)", {}, "float64"),
        ('y = Einsum<equation="ab,bc->ac">(x, w)', {}, "no int8 form"),
    ],
)
def test_a_layer_that_stays_in_float_has_its_reason(body, more, reason):
    model = graph(body, "(float[40, 40] x) => (float[40, 40] y)", **more)
    result, report = onepass.onnx.quantize(model)
    assert result == model
    assert reason in report.left_in_float[0].detail
    assert "Nothing was quantized" in str(report)


def test_weights_that_are_also_inputs_stay():
    model = graph("y = MatMul(x, w)", "(float[N, 40] x, float[40, 40] w) => (float[N, 40] y)")
    assert "also an input" in str(quantized(model)[1])


TWO = "[first] m = MatMul(x, w) r = Relu(m) [second] y = MatMul(r, v)"


@pytest.mark.parametrize("pattern", ["sec*", "v", "y"])
def test_skip_and_the_reports_figures(pattern):
    _, report = quantized(graph(TWO), skip=[pattern])
    assert [entry.name for entry in report.quantized] == ["first"]
    assert report.left_in_float == [("second", "MatMul", "a skip pattern matches it")]
    assert (report.weights, report.int8_share) == (3200, 0.5)
    assert (report.bytes_before, report.bytes_after) == (12800, 6400 + 1600 + 2 * 160)


def test_calibration_tames_loud_channels():
    loudness = np.where(np.arange(40) % 5, 1, 100).astype(np.float32)
    k = WEIGHTS["w"] / np.sqrt(loudness[:, None])  # Too even to tell of them without samples.
    model = graph("y = MatMul(x, k)", k=k)
    x, sample = (normal((64, 40), seed=seed) * loudness for seed in (1, 2))
    errors = [
        relative_error(
            session(onepass.onnx.quantize(model, calibration=given)[0]).run(None, {"x": x})[0],
            x.astype(np.float64) @ k,
        )
        for given in (None, iter([(sample,)]))
    ]
    assert errors[1] < min(0.02, errors[0] / 5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"skip": ["first", "third*"]},
            ValueError,
            "'third.' matches no layer; one is named 'first'",
        ),
        ({"skip": [3]}, TypeError, "skip must hold strings"),
        ({"calibration": []}, ValueError, "calibration has no inputs"),
        ({"calibration": {"x": normal((2, 40))}}, TypeError, "dicts or tuples, got str"),
        ({"calibration": [(normal((2, 40)), 1)]}, ValueError, "has 2 arrays, for the inputs x"),
        ({"calibration": [{"z": normal((2, 40))}]}, ValueError, "input 1 is unusable.*'x'"),
        ({"calibration": [(normal((2, 40)),), (normal((2, 7)),)]}, ValueError, "input 2 is unus"),
        ({"calibration": [(np.full((2, 40), np.nan, "f"),)]}, ValueError, "x is not finite"),
        ({"calibration": [(np.zeros((0, 40), "f"),)]}, ValueError, "nothing but zeros"),
    ],
)
def test_unusable_arguments(options, error, message):
    with pytest.raises(error, match=message):
        onepass.onnx.quantize(graph(TWO), **options)


def test_weights_that_are_not_finite():
    broken = WEIGHTS["v"].copy()
    broken[3, 4] = np.inf
    with pytest.raises(ValueError, match="the weights of second are not all finite"):
        onepass.onnx.quantize(graph(TWO, v=broken))


@pytest.mark.parametrize(("batch", "shape"), [("N", (20, 40)), (1, (5, 40)), (2, (3, 2, 40))])
def test_the_command(batch, shape, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_timing, "interleave", lambda *_: {"0": [0.004], "1": [0.002]})
    onnx.save(graph(TWO, ROWS.replace("N", str(batch))), "in.onnx", save_as_external_data=True)
    np.savez("samples.npz", x=normal(shape))
    command = ["quantize", "in.onnx", "out.onnx", "--calibration=samples.npz"]
    assert main([*command, "--skip=absent"]) == 1
    assert not Path("out.onnx").exists()
    assert main([*command, "--check"]) == 0
    output = capsys.readouterr().out
    for text in ("Quantized 2", "100.0% of the", "Relative error", "Size: original", "2.00x"):
        assert text in output
    assert int8_sizes(onnx.load("out.onnx")) == [1600, 1600]
