"""What onepass.onnx.fuse rewrites and what it leaves, each compared with the original."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onepass.onnx
from helpers import SEEDS, normal
from onnx_helpers import fused_kinds, model_of, random_inputs

# Each $name is a choice. The first of its options is what the pattern usually has.
NORM = """
    squares = Pow($centred, exponent) mean_square = ReduceMean<keepdims=$keepdims>(squares, axes)
    shifted = Add(mean_square, epsilon) root = Sqrt(shifted) $divide scaled = Mul($order)"""
CENTRE = "mean = ReduceMean<keepdims=$keepdims>(s, axes) d = Sub(s, mean)"
QUANTIZE = """
    v{k} = Mul(scaled, smooth{k}) size{k} = Abs(v{k}) absmax{k} = ReduceMax(size{k}, absmax_axes)
    exact{k} = Div(absmax{k}, largest) scale{k} = Max(exact{k}, floor)
    ratio{k} = Div(v{k}, scale{k})
    whole{k} = $round(ratio{k}) kept{k} = Clip(whole{k}, lowest, largest)
    q{k} = Cast<to=3>(kept{k})"""
GELU = """
    cube = Pow(gate, three) part = Mul(cube, cubic) inner = Add(gate, part) u = Mul(slope, inner)
    t = Tanh(u) factor = Add(t, one) halved = Mul(gate, half) activated = Mul(halved, factor)"""
PATTERNS = {
    "AddRmsNorm": ("s = Add(a, b)" + NORM.replace("$centred", "s"), "scaled"),
    "AddLayerNorm": (
        f"s = Add(a, b) {CENTRE} {NORM.replace('$centred', 'd')} y = Add(beta, scaled)",
        "y",
    ),
    "AddRmsNormDynamicQuant": (
        "s = Add(a, b)"
        + NORM.replace("$centred", "s")
        + QUANTIZE.format(k=1)
        + QUANTIZE.format(k=2),
        "q1 scale1 q2 scale2",
    ),
    "BiasGateGelu": (
        f"s = Add(a, beta) gate, up = Split<axis=$axis, num_outputs=2>(s) {GELU}"
        " y = Mul(up, activated)",
        "y",
    ),
    "GatedActivation": (
        "s = Add(beta, a) p = Sigmoid(s) silu = Mul($silu, p) y = Mul(silu, b)",
        "y",
    ),
    "GroupNorm": (
        """groups = Reshape(a, grouped) n = InstanceNormalization(groups, ones, zeros)
        sizes = Shape(a) back = Reshape(n, sizes) scaled = Mul(back, channels)
        s = Add(scaled, channels) p = Sigmoid(s) y = Mul($silu, p)""",
        "y",
    ),
}
TEXTS = {
    "keepdims": ["1", "0"],
    "divide": [
        "n = Div(@, root)",
        "inverse = Reciprocal(root) n = Mul(inverse, @)",
        "inverse = Div(one, root) n = Mul(@, inverse)",
        "n = Div(root, @)",
        "n = Div(b, root)",
    ],
    "order": ["n, gamma", "gamma, n"],
    "round": ["Round", "Floor"],
    "axis": ["-1", "2", "1"],
    "silu": ["s", "b"],
}
VECTORS = [
    normal(shape, seed=1) for shape in (4, (1, 1, 4), (4, 1), (4, 4), (), (1,), (2, 1, 1, 4))
]
CONSTANTS = {
    "exponent": [2.0, 4.0],
    "axes": [[-1], [2], [1], [1, 2]],
    "absmax_axes": [[-1], [1]],
    "epsilon": [1e-6, 1e-12, 1e-3, [0.5], np.full((1, 1, 1, 1), 0.5), np.arange(4.0)],
    "gamma": VECTORS,
    "beta": VECTORS,
    "smooth1": VECTORS,
    "smooth2": [normal(4, seed=2)],
    "largest": [127.0, 100.0],
    "lowest": [-128.0, -127.0, -50.0],
    "floor": [1e-8, 0.02],
    "one": [1.0, 1.01],
    "three": [3.0, 1.0],
    "cubic": [0.044715, 0.0447],
    "slope": [0.7978845608, 0.8],
    "half": [0.5, 0.25],
    "grouped": [[0, 2, -1], [4, 2, 8], [2, 2, -1]],
    "ones": [[1.0, 1.0], [1.0, 2.0]],
    "zeros": [[0.0, 0.0], [0.0, 1.0]],
    "channels": [normal(shape, seed=3) for shape in ((4, 1), (1, 4, 1), (4, 4, 1), 4, (4, 1, 1))],
}
B_SHAPES = ["N, 4, 4", "4, 4, 4", "M, 4, 4", "1, 4, 4", "4, 4, 1", "4"]


def choices_of(name):
    body = PATTERNS[name][0]
    texts = {key: options for key, options in TEXTS.items() if f"${key}" in body}
    words = set(
        (body + " one" + " gamma" * ("$order" in body))
        .replace(",", " ")
        .replace("(", " ")
        .replace(")", " ")
        .split()
    )
    return texts | {key: CONSTANTS[key] for key in CONSTANTS if key in words} | {"b": B_SHAPES}


def build(name, changes=None, extra=()):
    body, outputs = PATTERNS[name]
    chosen = {
        key: options[(changes or {}).get(key, 0)] for key, options in choices_of(name).items()
    }
    for key in TEXTS.keys() & chosen:
        body = body.replace(f"${key}", chosen[key])
    body = body.replace("@", "d" if name == "AddLayerNorm" else "s")
    constants = {key: chosen[key] for key in CONSTANTS if key in chosen}
    model = model_of(f"(float[N, 4, 4] a, float[{chosen['b']}] b) => ()", body, **constants)
    inner = [value for node in model.graph.node for value in node.output]
    for output in dict.fromkeys([*outputs.split(), *(inner[i % len(inner)] for i in extra)]):
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(output))
    return model


@pytest.mark.parametrize("name", PATTERNS)
def test_each_pattern_becomes_one_node(name):
    assert fused_kinds(build(name)) == [name]
    rest = {node.op_type for node in onepass.onnx.fuse(build(name))[0].graph.node}
    assert rest - {"Unsqueeze"} == {name}


@pytest.mark.parametrize("name", PATTERNS)
@settings(max_examples=80)
@given(data=st.data(), seed=SEEDS)
def test_a_mutated_pattern_keeps_its_function(name, data, seed):
    choices = choices_of(name)
    keys = data.draw(st.sets(st.sampled_from(sorted(choices)), max_size=2))
    changes = {key: data.draw(st.integers(0, len(choices[key]) - 1)) for key in sorted(keys)}
    model = build(name, changes, data.draw(st.lists(st.integers(0, 30), max_size=1)))
    scale = data.draw(st.sampled_from([1.0, 1e-3, 30.0]))
    fused_kinds(model, random_inputs(model, seed, scale, N=4, M=1), tolerance=3e-5)


def test_a_look_alike_is_left_alone_and_reported():
    for change, reason in (
        ({"keepdims": 1}, "a mean drops its axis"),
        ({"exponent": 1}, "its exponent is 4, not 2"),
        ({"axes": 2}, "the last axis alone"),
    ):
        model = build("AddLayerNorm", change)
        assert fused_kinds(model, random_inputs(model, N=4)) == []
        assert reason in str(onepass.onnx.fuse(model)[1])


def test_the_residual_sum_stays_an_output():
    assert fused_kinds(build("AddRmsNorm", extra=[0])) == ["AddRmsNorm"]


@pytest.mark.parametrize("epsilon", [0, 1, 2])
def test_each_epsilon_is_its_own(epsilon):
    model = build("AddRmsNorm", {"epsilon": epsilon})
    assert fused_kinds(model, random_inputs(model, scale=1e-3)) == ["AddRmsNorm"]


RMS = "p = Mul(x, x) m = ReduceMean(p, last) e = Add(m, epsilon) r = Sqrt(e) n = Div(x, r)"
SMALL = {"last": [-1], "epsilon": 1e-6}


def test_a_broadcast_is_not_taken_for_gamma():
    model = model_of(
        "(float[1, 1] x) => (float[1, 2] y)", f"{RMS} y = Mul(n, g)", g=[2.0, 3.0], **SMALL
    )
    assert fused_kinds(model) == ["RmsNorm"]


@pytest.mark.parametrize("tail", ["y = Identity(n)", "y = Mul(n, g)"])
@pytest.mark.parametrize("head", ["x = Add(a, b)", "s = Add(a, g) x = Add(b, s)"])
def test_an_optional_part_does_not_hide_the_match(head, tail):
    signature = "(float[N, 8] a, float[N, 8] b) => (float[N, 8] y)"
    model = model_of(signature, f"{head} {RMS} {tail}", g=normal(8), **SMALL)
    assert fused_kinds(model) == ["AddRmsNorm"]
    assert len(onepass.onnx.fuse(model)[0].graph.node) == 1


@pytest.mark.parametrize("code", [10, 16])
def test_sixteen_bit_data_with_a_float32_gamma(code):
    body = f"""narrow = Cast<to={code}>(a) x = Cast<to=1>(narrow) {RMS} scaled = Mul(n, g)
        rounded = Cast<to={code}>(scaled) y = Cast<to=1>(rounded)"""
    model = model_of("(float[N, 8] a) => (float[N, 8] y)", body, g=normal(8), **SMALL)
    tolerance = float(ml_dtypes.finfo("float16" if code == 10 else "bfloat16").eps)
    assert fused_kinds(model, tolerance=tolerance) == ["RmsNorm"]


@pytest.mark.parametrize(
    "quantized",
    [
        "y = QuantizeLinear<axis=0, output_dtype=3>(n, s)",
        "rows = Shape(s) z = ConstantOfShape<value=int8[1] {0}>(rows)"
        " y = QuantizeLinear<axis=0>(n, s, z)",
        "c = Unsqueeze(s, last) i = Reciprocal(c) v = Mul(n, i) w = Round(v) y = Cast<to=3>(w)",
    ],
)
def test_other_spellings_of_quantization(quantized):
    body = f"""{RMS} a = Abs(n) absmax = ReduceMax<keepdims=0>(a, last)
    s = Mul(absmax, step) {quantized}"""
    model = model_of(
        "(float[N, 8] x) => (int8[N, 8] y, float[N] s)", body, 21, step=1 / 127, **SMALL
    )
    assert fused_kinds(model) == ["AddRmsNormDynamicQuant"]


def test_inside_if_and_loop_with_constants_from_outside():
    body = f"""
        y = Loop<body = step (int64 i, bool go, float[2, 8] x) => (bool more, float[2, 8] next) {{
            more = Identity(go)
            next = If<
                then_branch = yes () => (float[2, 8] z) {{ {RMS} z = Mul(n, g) }},
                else_branch = no () => (float[2, 8] w) {{ n = LayerNormalization(x, g) w = Neg(n) }}
            >(flag)
        }}>(count, "", a)"""
    signature = "(float[2, 8] a, bool flag) => (float[2, 8] y)"
    model = model_of(signature, body, count=3, g=normal(8), **SMALL)
    for flag in (False, True):
        assert sorted(fused_kinds(model, {"flag": np.array(flag)})) == ["LayerNorm", "RmsNorm"]


def test_an_initializer_that_is_an_input_is_no_constant():
    model = model_of("(float[2, 8] x, float epsilon) => (float[2, 8] n)", RMS, **SMALL)
    assert fused_kinds(model, {"epsilon": np.array(0.5, np.float32)}) == []


def recurrent(op_type, attributes="", rest="", dtype="float32", directions=1):
    rows = 5 * (4 if op_type == "LSTM" else 3)
    shapes = {"w": (rows, 8), "r": (rows, 5), "b": (2 * rows,), "p": (15,), "h0": (3, 5)}
    constants = {
        k: (normal((directions, *s), seed=len(s)) / 3).astype(dtype) for k, s in shapes.items()
    }
    kind = {"float32": "float", "float16": "float16"}[dtype]
    body = f"y, h = {op_type}<hidden_size=5{attributes}>(x, w, r, b, lengths, h0{rest})"
    signature = (
        f"({kind}[4, 3, 8] x, int32[3] lengths) => ({kind}[4, D, 3, 5] y, {kind}[D, 3, 5] h)"
    )
    return model_of(signature, body, **constants)


LENGTHS = {"lengths": np.array([4, 0, 2], np.int32)}


@pytest.mark.parametrize(
    ("op_type", "attributes", "options"),
    [
        ("LSTM", "", {"rest": ", h0"}),
        ("LSTM", ', direction="bidirectional"', {"directions": 2}),
        ("LSTM", ', direction="reverse"', {"dtype": "float16"}),
        ("GRU", "", {}),
        ("GRU", ', linear_before_reset=1, activations=["Sigmoid", "Tanh"]', {}),
    ],
)
def test_recurrent_nodes_with_lengths(op_type, attributes, options):
    model = recurrent(op_type, attributes, **options)
    assert fused_kinds(model, LENGTHS, 2e-3 if "dtype" in options else 1e-5) == [op_type]
    assert fused_kinds(model, LENGTHS, 0.05, quantize="int8") == [op_type]


@pytest.mark.parametrize(
    ("attributes", "rest", "reason"),
    [
        (", clip=0.5", "", "clips its gates"),
        (", input_forget=1", "", "couples"),
        (', activations=["Sigmoid", "Relu", "Tanh"]', "", "other activations"),
        ("", ", h0, p", "peepholes"),
    ],
)
def test_unsupported_recurrent_nodes_stay(attributes, rest, reason):
    model = recurrent("LSTM", attributes, rest)
    assert fused_kinds(model, LENGTHS) == []
    assert reason in str(onepass.onnx.fuse(model)[1])


CELL = """
    from_h = Gemm<transB=1>(h0, r, b) from_x = Gemm<alpha=0.5>(x, w) z = Add(from_h, from_x)
    zi, zo, zf, zg = Split<axis=1, num_outputs=4>(z)
    i = Sigmoid(zi) f = Sigmoid(zf) o = Sigmoid(zo) g = Tanh(zg)
    kept = Mul(c0, f) added = Mul(i, g) c = Add(added, kept) t = Tanh(c) h = Mul(o, t)"""


@pytest.mark.parametrize(
    ("old", "new", "count"),
    [
        ("", "", 1),
        ("Sigmoid(zf)", "Sigmoid(zi)", 0),
        ("Tanh(zg)", "Sigmoid(zg)", 0),
        ("Mul(c0, f)", "Mul(i, f)", 0),
    ],
)
def test_a_spelled_out_lstm_cell(old, new, count):
    signature = "(float[A, 8] x, float[B, 5] h0, float[C, 5] c0) => (float[N, 5] h, float[N, 5] c)"
    weights = {"w": normal((8, 20)), "r": normal((20, 5), seed=1), "b": normal(20, seed=2)}
    model = model_of(signature, CELL.replace(old, new), **weights)
    for single in "ABCD":
        assert fused_kinds(model, random_inputs(model, **{single: 1})) == ["LSTMCell"] * count


def test_an_adaptive_instance_norm_spelled_as_a_layer_norm():
    body = f"""mean = ReduceMean(a, last) x = Sub(a, mean) {RMS}
        factor = Add(scale, one) scaled = Mul(factor, n) y = Add(scaled, shift)"""
    signature = (
        "(float[N, 4, L] a, float[1, 4, 1] scale, float[N, 4, 1] shift) => (float[N, 4, L] y)"
    )
    model = model_of(signature, body, one=1.0, **SMALL)
    assert fused_kinds(model, random_inputs(model, L=9)) == ["GroupNorm"]
    assert len(onepass.onnx.fuse(model)[0].graph.node) == 1


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        (f"x = Add(a, b) {RMS} y = Mul(n, x)", ["RmsNorm"]),
        (f"x = Add(a, b) like = CastLike(g, x) {RMS} y = Mul(n, like)", ["AddRmsNorm"]),
        (
            """x = Add(a, b) w = Add(a, a) gx = ReduceMax(x, first) gw = ReduceMax(w, first)
            nx = RMSNormalization(x, gw) nw = RMSNormalization(w, gx) y = Sub(nx, nw)""",
            ["RmsNorm", "AddRmsNorm"],
        ),
    ],
)
def test_no_fusion_waits_for_its_own_result(body, kinds):
    signature = "(float[1, 8] a, float[1, 8] b) => (float[1, 8] y, float[1, 8] x)"
    model = model_of(signature, body, 23, g=normal(8), first=[0], **SMALL)
    assert fused_kinds(model) == kinds
