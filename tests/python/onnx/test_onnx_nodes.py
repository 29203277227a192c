"""The custom operators in ONNX Runtime, against the Python functions."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import onepass
from helpers import assert_same_bits, normal, run_python
from onnx_helpers import assert_agree, model_of, random_inputs, relative_error, session

X, OTHER, GAMMA = normal((3, 4, 8)), normal((3, 4, 8), seed=1), normal(8, seed=2)
QUANTIZED, SCALES = onepass.dynamic_quant(X)
W, R, BIAS = normal((12, 8), seed=3), normal((12, 3), seed=4), normal(12, seed=5)
LENGTHS = np.array([3, 1, 2, 3], np.int32)
MASK, COS = normal((3, 1, 1, 4), seed=6) > 0, normal((1, 4, 2), seed=7)


PAGE = (Path(__file__).parents[3] / "docs" / "onnx_nodes.md").read_text()
DOCUMENTED = dict(re.findall(r"^\| `(\w+)` \|[^|]+\| ([^|]+) \|", PAGE, re.MULTILINE))
"""Each node's outputs."""


def one_node(op_type, inputs, outputs, constant=False, **attributes):
    """Its outputs have no declared types, so the library must infer them."""
    names = [f"out_{name}" for name in outputs.split()]
    everything = [f"out_{name}" for name in DOCUMENTED[op_type].split()]
    node = helper.make_node(op_type, list(inputs), everything, domain="ai.onepass", **attributes)
    for name, text in (("inputs", " ".join(inputs)), ("outputs", outputs)):
        node.attribute.append(helper.make_attribute(name, text))
    fed = dict(list(inputs.items())[: 1 if constant else None])
    graph = helper.make_graph(
        [node],
        "test",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for k, v in fed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in names],
        [onnx.numpy_helper.from_array(v, k) for k, v in inputs.items() if k not in fed],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onepass", 1)]
    return session(helper.make_model(graph, ir_version=10, opset_imports=opsets)), fed


def split_directions(results):
    return results[0][:, :, None], *results[1:]


CASES = {
    "Attention": (
        {"q": X, "k": OTHER, "v": X, "mask": MASK},
        "y",
        {"num_heads": 2, "softcap": 0.5},
        lambda: [onepass.attention(X, OTHER, X, num_heads=2, mask=MASK, softcap=0.5)],
    ),
    "QuantizedConv": (
        {"x": X, "weight": W},
        "result",
        {"kernel": "2", "strides": "2", "dilations": "1", "pads": "0 0"},
        lambda: [
            onepass.QuantizedLinear(W)(
                X.reshape(3, 4, 4, 2).swapaxes(1, 2).reshape(3, 4, 8)
            ).swapaxes(1, 2)
        ],
    ),
    "RealTokens": ({"mask": MASK}, "y", {}, lambda: [MASK[:, 0, 0]]),
    "Rotary": (
        {"x": X, "cos": COS, "sin": -COS},
        "y",
        {"num_heads": 2, "interleaved": 1, "rotated": 2},
        lambda: [onepass.rotary(X, COS, -COS, num_heads=2, interleaved=True, rotated=2)],
    ),
    "LayerNorm": (
        {"x": X, "beta": GAMMA},
        "variance y",
        {"axis": 1, "epsilon": 0.5},
        lambda: onepass.layer_norm(X, None, GAMMA, axis=1, epsilon=0.5, return_stats=True)[::-2],
    ),
    "RmsNorm": (
        {"x": X, "gamma": GAMMA},
        "y",
        {"gamma_offset": 1.0, "dtype": "float16"},
        lambda: [onepass.rms_norm(X, GAMMA, gamma_offset=1, dtype="float16")],
    ),
    "AddLayerNorm": (
        {"x1": X[:1], "x2": OTHER, "bias": GAMMA},
        "y x",
        {},
        lambda: onepass.add_layer_norm(np.broadcast_to(X[:1], X.shape), OTHER, bias=GAMMA),
    ),
    "AddRmsNorm": (
        {"x1": X, "x2": OTHER},
        "y",
        {},
        lambda: [onepass.add_rms_norm(X, OTHER, return_sum=False)],
    ),
    "GroupNorm": (
        {"x": X, "gamma": GAMMA[:4, None], "bias": X[:, :, :1].copy()},
        "y mean",
        {"num_groups": 2},
        lambda: onepass.group_norm(X, 2, GAMMA[:4], bias=X[:, :, 0], return_stats=True)[:2],
    ),
    "GatedActivation": (
        {"x": X, "up": OTHER},
        "y",
        {"activation": "silu"},
        lambda: [onepass.gated_activation(X, up=OTHER, activation="silu")],
    ),
    "BiasGateGelu": ({"x": X, "bias": GAMMA}, "y", {}, lambda: [onepass.bias_gate_gelu(X, GAMMA)]),
    "AddRmsNormDynamicQuant": (
        {"x1": X, "gamma": GAMMA},
        "y1 scale1",
        {"dst_type": "int4"},
        lambda: onepass.add_rms_norm_dynamic_quant(X, None, GAMMA, dst_type="int4")[::5],
    ),
    "DynamicQuant": ({"x": X}, "y scale", {}, lambda: (QUANTIZED, SCALES)),
    "Dequantize": (
        {"y": QUANTIZED, "scale": SCALES},
        "x",
        {},
        lambda: [onepass.dequantize(QUANTIZED, SCALES)],
    ),
    "ToLayout": (
        {"x": X},
        "y",
        {"layout": "FRACTAL_NZ"},
        lambda: [onepass.to_layout(X, "FRACTAL_NZ")],
    ),
    "FromLayout": (
        {"x": onepass.to_layout(X, "FRACTAL_NZ")},
        "y",
        {"layout": "FRACTAL_NZ", "shape": "3 4 8"},
        lambda: [X],
    ),
    "LSTM": (
        {"x": X, "weight_ih": W, "weight_hh": R, "lengths": LENGTHS},
        "y h c",
        {"quantize": "int8"},
        lambda: split_directions(onepass.LSTM(W, R, quantize="int8")(X, LENGTHS)),
    ),
    "GRU": (
        {"x": X, "weight_ih": W[:9], "weight_hh": R[:9], "bias_hh": BIAS[:9]},
        "h",
        {"direction": "reverse"},
        lambda: onepass.GRU(W[:9], R[:9], None, BIAS[:9], direction="reverse")(X)[1:],
    ),
    "DynamicRnnV2": (
        {"x": X, "weight_input": W.T.copy(), "weight_hidden": R.T.copy()},
        "y output_c",
        {},
        lambda: onepass.dynamic_rnn_v2(X, W.T, R.T)[:3:2],
    ),
    "QuantizedLinear": (
        {"y": QUANTIZED, "scale": SCALES, "weight": W, "bias": BIAS},
        "result",
        {},
        lambda: [onepass.QuantizedLinear(W, BIAS)(QUANTIZED, SCALES)],
    ),
}


SIGNS = onepass.smoothing_scale(8)
UP, GATE, DOWN = (
    onepass.QuantizedLinear(w, b, smooth_scale=onepass.smoothing_scale(w.shape[1]), rotate=True)
    for w, b in ((W, BIAS), (-W, None), (W.T, GAMMA))
)


def stored(layer, name="{}"):
    form = layer.int8_weights()
    return {name.format(k): form[k] for k in ("weight", "bias", "weight_scale") if k in form}


def int8_lstm():
    form = onepass.LSTM(W, R, quantize="int8").int8_weights()
    return {name: array for name, array in form.items() if name.startswith("weight")}


CASES |= {
    "DynamicQuant, rotated": (
        {"x": X, "smooth_scale": SIGNS},
        "y scale",
        {"rotate": 1},
        lambda: onepass.dynamic_quant(X, smooth_scale=SIGNS, rotate=True),
    ),
    "AddLayerNormDynamicQuant": (
        {"x1": X, "x2": OTHER, "beta": GAMMA},
        "y scale normalized x",
        {"rotate": 1},
        lambda: onepass.add_layer_norm_dynamic_quant(
            X, OTHER, beta=GAMMA, return_normalized=True, rotate=True
        ),
    ),
    "ActivationDynamicQuant": (
        {"x": X, "bias": GAMMA},
        "y scale",
        {"activation": "silu", "gate": "second"},
        lambda: onepass.activation_dynamic_quant(X, GAMMA, activation="silu", gate="second"),
    ),
    "LSTM, stored in int8": (
        {"x": X, **int8_lstm()},
        "h",
        {},
        lambda: onepass.LSTM(W, R, quantize="int8")(X)[1:2],
    ),
    "QuantizedLinear, of floats": (
        {"y": X, **stored(UP), "smooth_scale": SIGNS},
        "result",
        {"rotate": 1, "activation": "gelu", "gate": "first", "result_type": "float16"},
        lambda: [UP(X, activation="gelu", gate="first", dtype="float16")],
    ),
    "QuantizedLinearGroup": (
        {"y": X, "smooth_scale": SIGNS, **stored(UP, "{}1"), **stored(GATE, "{}2")},
        "result1 result2",
        {"rotate": 1},
        lambda: [UP(X), GATE(X)],
    ),
    "QuantizedMLP": (
        {"y": QUANTIZED, "scale": SCALES, "residual": OTHER, "smooth_scale": SIGNS}
        | {**stored(UP, "up_{}"), **stored(GATE, "gate_{}"), **stored(DOWN, "down_{}")}
        | {"down_smooth_scale": onepass.smoothing_scale(12)},
        "result",
        {"rotate": 1, "activation": "silu"},
        lambda: [
            onepass.QuantizedMLP(UP, DOWN, activation="silu", gate=GATE)(
                QUANTIZED, SCALES, residual=OTHER
            )
        ],
    ),
}


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_every_node_infers_and_gives_the_functions_bits(name, constant):
    inputs, outputs, attributes, expected = CASES[name]
    running, fed = one_node(name.split(",")[0], inputs, outputs, constant, **attributes)
    for declared, found, exact in zip(
        running.get_outputs(), running.run(None, fed), expected(), strict=True
    ):
        assert declared.shape == list(exact.shape)
        assert_same_bits(found, exact)


def test_weights_that_are_inputs_are_packed_at_each_call():
    running, fed = one_node("GRU", {"x": X, "weight_ih": W[:9], "weight_hh": R[:9]}, "h")
    for w in (W[:9], W[3:]):
        assert_same_bits(running.run(None, fed | {"weight_ih": w})[0], onepass.GRU(w, R[:9])(X)[1])


@pytest.mark.parametrize("threads", [1, 3])
def test_any_pool_and_concurrent_runs_give_the_same_bits(threads):
    w, r, x = normal((1024, 64)) / 8, normal((1024, 256)) / 16, normal((12, 1, 64))
    model = model_of(
        "(float[T, 1, 64] x) => (float y)", "y, h, c = ai.onepass.LSTM(x, w, r)", w=w, r=r
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    running, expected = session(model, threads=threads), onepass.LSTM(w, r)(x)[0][:, :, None]
    with ThreadPoolExecutor(3) as pool:
        for (y,) in pool.map(lambda _: running.run(None, {"x": x}), range(12)):
            assert_same_bits(y, expected)


def test_options_may_get_the_library_again():
    model = model_of("(float[2] x) => (float[2] y)", "y = ai.onepass.RmsNorm(x)")
    options = None
    for _ in range(3):
        options = onepass.onnx.session_options(onepass.onnx.session_options(options))
        running = onnxruntime.InferenceSession(model.SerializeToString(), options)
        assert running.run(None, {"x": np.full(2, 64, "float32")})[0].tolist() == [1, 1]
        options = running.get_session_options()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("limit", ["OMP_NUM_THREADS", "fork"])
def test_what_limits_openmp_leaves_a_session_its_threads(limit, tmp_path):
    model = model_of("(float[512, 1024] x) => (float[512, 1024] y)", "y = ai.onepass.RmsNorm(x)")
    onnx.save(model, tmp_path / "model.onnx")
    code = f"""
        import os, onnxruntime, onepass.onnx
        if {limit == "fork"} and os.fork():
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        options = onepass.onnx.session_options()
        options.intra_op_num_threads = 2
        running = onnxruntime.InferenceSession({str(tmp_path / "model.onnx")!r}, options)
        running.run(None, dict(x=np.ones((512, 1024), "float32")))
        os._exit(0)  # As multiprocessing's workers do.
    """
    threads = "2" if limit == "fork" else "1"
    log = run_python(code, ONEPASS_VERBOSE="1", OMP_NUM_THREADS=threads).stderr
    assert int(re.search(r"tasks=(\d+)", log)[1]) > 1


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = ai.onepass.RmsNorm(x, short)", r"rms_norm: gamma must broadcast"),
        ("y = ai.onepass.RmsNorm(x, wide)", "RmsNorm: gamma must have a supported type"),
        ("y = ai.onepass.RmsNorm<epsilon=1>(x)", "epsilon must be a float, got an integer"),
        ('y = ai.onepass.RmsNorm<dtype="float16">(x)', "float16"),
        ('y = ai.onepass.RmsNorm<inputs="x beta">(x, x)', "inputs must name .* got 'beta'"),
        ('y = ai.onepass.RmsNorm<inputs="x gamma">(x)', "has 1 inputs, but names for 2"),
        ('y = ai.onepass.RmsNorm<inputs="gamma">(x)', "x is required"),
        ("y = ai.onepass.RmsNorm(x, x, x)", "has 3 inputs"),
        ('y, m, v = ai.onepass.LayerNorm(x, "", x)', "absent|left out"),
        ("y, m, v, w = ai.onepass.LayerNorm(x)", "must have 3 outputs|type inference failed"),
        ('y = ai.onepass.LayerNorm<outputs="y mean">(x)', "output size 1 not in range"),
        ("y, m, v = ai.onepass.GroupNorm<num_groups=3>(x)", "num_groups must divide"),
        ('y = ai.onepass.GatedActivation<activation="mish">(x)', "activation must be"),
        ("y, m, v = ai.onepass.LSTM(x, x, x)", "LSTM: "),
        ('y = ai.onepass.FromLayout<layout="NC1HWC0", shape="2 x">(x)', "shape must be sizes"),
    ],
)
def test_a_bad_node_is_an_error(node, message):
    model = model_of(
        "(float[2, 8] x) => (float[2, 8] y)", node, short=np.ones(3), wide=np.ones(8, np.uint64)
    )
    model.graph.value_info.extend(helper.make_tensor_value_info(name, 1, None) for name in "mv")
    with pytest.raises(Exception, match=message):
        session(model).run(None, random_inputs(model))


def test_the_library_needs_no_python_package():
    path = Path(__file__).parents[1] / "data" / "fused_v1.onnx"
    run_python(f"""
        import gc, sys, onnxruntime
        del sys.modules["onepass"]
        for _ in range(2):
            options = onnxruntime.SessionOptions()
            options.register_custom_ops_library({onepass.onnx.library_path()!r})
            running = onnxruntime.InferenceSession({str(path)!r}, options)
            running.run(None, {{"x": np.ones((3, 2, 8), np.float32)}})
            del running, options
            gc.collect()
    """)


def test_a_model_of_version_1_runs():
    fused, original = (
        onnx.load(Path(__file__).parents[1] / "data" / f"{name}_v1.onnx")
        for name in ("fused", "unfused")
    )
    assert len({node.op_type for node in fused.graph.node if node.domain == "ai.onepass"}) == 10
    inputs = random_inputs(original)
    for model in (fused, onepass.onnx.fuse(fused)[0]):  # Which repairs it.
        assert_agree(session(model).run(None, inputs), session(original).run(None, inputs), 1e-5)


def test_a_quantized_model_of_version_1_runs():
    int8, original = (
        onnx.load(Path(__file__).parents[1] / "data" / f"{name}_v1.onnx")
        for name in ("quantized", "unquantized")
    )
    assert len({node.op_type for node in int8.graph.node if node.domain == "ai.onepass"}) == 8
    inputs = random_inputs(original)
    for a, b in zip(*(session(m).run(None, inputs) for m in (int8, original)), strict=True):
        assert relative_error(a, b) < 0.03
