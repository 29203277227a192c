"""A pattern with one operation, attribute or constant changed still gives what that graph gives."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onepass.onnx
from helpers import normal
from onepass.onnx._model import definitions
from onnx_graphs import ATTENTION, HEADS, JOIN, LAYER, PADDING, PLACES, WINDOW, batch, graph
from onnx_helpers import IS_OLDER_RUNTIME, relative_error, session


def rotated(x):
    return f"""
    {x}1 = Slice({x}, first, third, fourth) {x}2 = Slice({x}, third, end, fourth) {x}n = Neg({x}2)
    {x}t = Concat<axis=-1>({x}n, {x}1) {x}c = Mul({x}, cos) {x}s = Mul({x}t, sin)
    {x}r = Add({x}c, {x}s)"""


def repeated(x):
    return (
        f"{x}u = Unsqueeze({x}, third) {x}e = Expand({x}u, repeat) {x}g = Reshape({x}e, repeated)"
    )


MODERN = f"""{WINDOW}
    steps = Cast<to=1>(column) angles = Mul(steps, rates) cos = Cos(angles) sin = Sin(angles)
    all = MatMul(x, grouped) q, k, v = Split<axis=-1>(all, parts)
    q4 = Reshape(q, split) k4 = Reshape(k, split) v4 = Reshape(v, split)
    qn = RMSNormalization<epsilon=0.01>(q4, gamma4) qh = Transpose<perm=[0, 2, 1, 3]>(qn)
    kh = Transpose<perm=[0, 2, 1, 3]>(k4) vh = Transpose<perm=[0, 2, 1, 3]>(v4)
    {rotated("qh")} {rotated("kh")} {repeated("khr")} {repeated("vh")}
    kt = Transpose<perm=[0, 1, 3, 2]>(khrg) qs = Mul(qhr, half) products = MatMul(qs, kt)
    small = Div(products, cap) bounded = Tanh(small) capped = Mul(bounded, cap)
    scores = Where(seen, capped, lowest) weights = Softmax<axis=3>(scores)
    mixed = MatMul(weights, vhg) {JOIN}"""
IDS = f"{PLACES} ids = Expand(places, sizes)"
NODES = f"""{WINDOW} ids = Expand(places, sizes) {HEADS} kh = Transpose<perm=[0, 2, 1, 3]>(k4)
    qr = RotaryEmbedding<interleaved=1>(qh, cos_table, sin_table, ids)
    kr = RotaryEmbedding<interleaved=1>(kh, cos_table, sin_table, ids)
    mixed = Attention<softcap=2.0>(qr, kr, vh, seen) {JOIN}"""
ROWS = f"""{WINDOW} q = MatMul(x, wq) k = MatMul(x, narrow) v = Tanh(k)
    attended = Attention<q_num_heads=4, kv_num_heads=2, scale=0.3>(q, k, v, seen)"""
INT32 = "mask32 = Cast<to=6>(mask)"
OPTIMIZED = f"""{INT32} lengths = ReduceSum<keepdims=0>(mask32, second)
    attended = com.microsoft.Attention<num_heads=4>(x, joined, biases, lengths)
    out = com.microsoft.FusedMatMul<alpha=0.5>(attended, wo)
    n = com.microsoft.SkipLayerNormalization(out, x, gamma, beta, beta)
    h = com.microsoft.BiasGelu(n, beta)"""
MULTI_HEAD = f"""{INT32} {IDS} q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    qr = com.microsoft.RotaryEmbedding(q, ids, cos_table, sin_table)
    attended = com.microsoft.MultiHeadAttention<num_heads=4>(qr, k, v, biases, mask32)
    n, , , total = com.microsoft.SkipSimplifiedLayerNormalization(attended, x, gamma)
    g = com.microsoft.FastGelu(n, beta) h = Add(g, total)"""
NORM = """squares = Pow(d, two) variance = ReduceMean(squares, last)
    shifted = Add(variance, epsilon) root = Sqrt(shifted) n = Div(d, root) scaled = Mul(n, gamma)"""
GELU = "u = Div(g, root2) e = Erf(u) f = Add(e, one) p = Mul(g, f) a = Mul(p, half)"
STEPS = "steps = Transpose<perm=[1, 0, 2]>(x) lengths = ReduceSum<keepdims=0>(mask32, second)"
CELL = """
    start = Gather<axis=1>(x, i0) stop = Gather<axis=1>(x, back) c0 = Neg(stop)
    from_h = Gemm<transB=1>(stop, r, b) from_x = Gemm<alpha=0.5, transB=1>(start, w)
    z = Add(from_h, from_x) zi, zo, zf, zg = Split<axis=1, num_outputs=4>(z)
    i = Sigmoid(zi) f = Sigmoid(zf) o = Sigmoid(zo) g = Tanh(zg)
    kept = Mul(c0, f) new = Mul(i, g) c = Add(new, kept) t = Tanh(c) h = Mul(o, t)"""


def recurrent(gates, front=(1,)):
    shapes = {"w": (16 * gates, 16), "r": (16 * gates, 16), "b": (16 * gates * (1 + len(front)),)}
    return {k: normal((*front, *shape), seed=ord(k)) / 8 for k, shape in shapes.items()}


# Each with a node that it becomes. Those with an int8 node go through `quantize`.
PATTERNS = {
    "attention": ("Attention", graph(f"{PADDING} {ATTENTION} {LAYER}", "h")),
    "modern attention": ("Rotary", graph(MODERN, "attended", 23)),
    "attention of heads": ("Rotary", graph(NODES, "attended", 25)),
    "attention of rows": ("Attention", graph(ROWS, "attended", 23)),
    "optimized attention": ("Attention", graph(OPTIMIZED, "h")),
    "optimized heads": ("Rotary", graph(MULTI_HEAD, "h")),
    "layer norm": (
        "AddLayerNorm",
        graph(
            f"""y = Sin(x) s = Add(x, y) mean = ReduceMean(s, last) d = Sub(s, mean) {NORM}
            h = Add(scaled, beta)""",
            "h",
        ),
    ),
    "norm nodes": (
        "RmsNorm",
        graph("n = LayerNormalization(x, gamma, beta) h = RMSNormalization(n, gamma)", "h", 23),
    ),
    "group norm": (
        "GroupNorm",
        graph(
            """t = Transpose<perm=[0, 2, 1]>(x) n = GroupNormalization<num_groups=4>(t, gamma, beta)
            p = Sigmoid(n) h = Mul(n, p)""",
            "h",
            21,
        ),
    ),
    "gate": (
        "GatedActivation",
        graph(
            f"s = Add(x, beta) g, up = Split<axis=-1, num_outputs=2>(s) {GELU} h = Mul(a, up)", "h"
        ),
    ),
    "quantizer": (
        "AddRmsNormDynamicQuant",
        graph(
            f"""d = Sin(x) {NORM} size = Abs(scaled) top = ReduceMax(size, last)
            step = Div(top, largest) ratio = Div(scaled, step) whole = Round(ratio)
            h = Cast<to=3>(whole)""",
            "h step",
        ),
    ),
    "mlp": (
        "QuantizedMLP",
        graph(
            f"""n = LayerNormalization(x, gamma) m = MatMul(n, wq) g = Add(m, beta) {GELU}
            up = MatMul(n, wk) gated = Mul(a, up) down = MatMul(gated, wo) h = Add(down, x)""",
            "h",
        ),
    ),
    "joined weights": (
        "QuantizedLinearGroup",
        graph(
            """m = MatMul(x, grouped) q = Slice(m, first, third, last)
            k = Slice(m, eighth, end, last) v = Gather<axis=2>(m, middle)""",
            "q k v",
            eighth=[8],
        ),
    ),
    "gemm": (
        "QuantizedLinear",
        graph(
            """flat = Flatten<axis=2>(x) m = Gemm<alpha=0.5, beta=2.0, transB=1>(flat, wq, beta)
            h = Gelu<approximate="tanh">(m)""",
            "h",
            20,
        ),
    ),
    "lstm": (
        "LSTM",
        graph(
            f"{INT32} {STEPS} y, h = LSTM<hidden_size=16>(steps, w, r, b, lengths)",
            "y h",
            **recurrent(4),
        ),
    ),
    "gru": (
        "GRU",
        graph(
            f"{INT32} {STEPS} y, h = GRU<hidden_size=16>(steps, w, r, b, lengths)",
            "y h",
            **recurrent(3),
        ),
    ),
    "cell": ("LSTMCell", graph(CELL, "h c", **recurrent(4, ()))),
}
SIBLINGS = [
    "Add Sub Mul Div Max", "Pow Mul", "Neg Abs Sqrt Relu Tanh Sigmoid Erf Identity", "Round Floor",
    "Softmax LogSoftmax Hardmax", "ReduceMean ReduceMax ReduceSum", "And Or", "Cos Sin",
    "LessOrEqual Less Greater Equal", "IsNaN IsInf", "LayerNormalization RMSNormalization",
    "BiasGelu FastGelu",
]  # fmt: skip
ATTRIBUTES = {
    "Softmax": {"axis": [1, 2]},
    "Transpose": {"perm": [[0, 1, 2, 3], [0, 2, 1, 3], [0, 2, 3, 1], [1, 2, 0, 3], [0, 3, 1, 2]]},
    "Concat Split Gather": {"axis": [0, 1, 2, -2]},
    "ReduceMean ReduceMax": {"keepdims": [0]},
    "LayerNormalization RMSNormalization": {"axis": [-2, 0], "epsilon": [0.5]},
    "GroupNormalization": {"num_groups": [2, 16], "epsilon": [0.5]},
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": {"epsilon": [0.5]},
    "Gemm FusedMatMul": {"alpha": [-2.0], "beta": [0.0], "transA": [1], "transB": [0, 1]},
    "Gelu": {"approximate": ["none"]},
    "RotaryEmbedding": {"interleaved": [0, 1], "rotary_embedding_dim": [2, 4], "num_heads": [2]},
    "Attention MultiHeadAttention": {
        "scale": [0.0, 2.0, -1.0], "softcap": [0.0, 0.5], "is_causal": [1], "num_heads": [2],
        "left_window_size": [1, 64], "right_window_size": [0], "softmax_precision": [1],
        "qk_matmul_output_mode": [2], "unidirectional": [1], "mask_filter_value": [-1.0, -1e30],
        "do_rotary": [1], "qkv_hidden_sizes": [[16, 16, 16]],
    },
    "LSTM GRU": {
        "clip": [0.5], "direction": ["reverse"], "input_forget": [1], "linear_before_reset": [1],
        "activations": [["Sigmoid", "Relu", "Tanh"], ["HardSigmoid", "Tanh"]],
    },
}  # fmt: skip


def other_constants(array):
    if array.dtype.kind == "f":
        return [array * np.float32(factor) for factor in (-1, 0.001, 0.9)] + [array[None]]
    flat = [np.where(np.arange(array.size) == place, 1, 0) for place in range(array.size)]
    return [array + sign * one.reshape(array.shape) for one in flat for sign in (1, -1)]


def mutations(model):
    """Each is a field of the graph, a place in it, and what to put there."""
    constants = [tensor.name for tensor in model.graph.initializer]
    for place, node in enumerate(model.graph.node):

        def changed(node=node, **fields):
            names = ("op_type", "domain", "input", "output", "attribute")
            return onnx.NodeProto(**{name: getattr(node, name) for name in names} | fields)

        nodes = [changed(input=node.input[::-1])] if len(node.input) == 2 else []
        for family in (names.split() for names in SIBLINGS):
            nodes += [changed(op_type=other) for other in family if node.op_type in family]
        for name, values in next(
            (table for names, table in ATTRIBUTES.items() if node.op_type in names.split()), {}
        ).items():
            kept = [given for given in node.attribute if given.name != name]
            nodes += [changed(attribute=[*kept, helper.make_attribute(name, v)]) for v in values]
        # A divisor near zero would magnify every rounding.
        nodes = [n for n in nodes if n.op_type != "Div" or n.input[1] in (*constants, "root")]
        yield from (("node", place, each) for each in nodes if each != node)
    for place, tensor in enumerate(model.graph.initializer):
        for array in other_constants(numpy_helper.to_array(tensor)):
            yield "initializer", place, numpy_helper.from_array(np.asarray(array), tensor.name)


def rewritten(model, kind):
    change = onepass.onnx.quantize if kind.startswith("Quantized") else onepass.onnx.fuse
    return change(model, skip_padding=None)[0]


def assert_equal_results(result, inputs, expected, tolerance, what):
    # ONNX Runtime's own optimizer takes some look-alikes for norms.
    running = session(result, optimize=False, threads=1)
    for given, rights in zip(inputs, expected, strict=True):
        for found, right in zip(running.run(None, given), rights, strict=True):
            assert (found.shape, found.dtype) == (right.shape, right.dtype), what
            assert not (found.any() or right.any()) or relative_error(found, right) < tolerance, (
                what
            )


@pytest.mark.parametrize("name", PATTERNS)
def test_a_changed_pattern_keeps_its_results(name):
    if IS_OLDER_RUNTIME and name in ("attention of heads", "attention of rows", "optimized heads"):
        pytest.skip("this ONNX Runtime is no reference for it")
    kind, model = PATTERNS[name]
    tolerance = 0.04 if kind.startswith("Quantized") else 1e-3 if "Quant" in kind else 1e-4
    assert kind in {node.op_type for node in rewritten(model, kind).graph.node if node.domain}
    chance, compared = random.Random(name), 0
    changes = list(mutations(model))
    chance.shuffle(changes)
    for field, place, new in [("node", 0, model.graph.node[0]), *changes]:
        changed = onnx.ModelProto.FromString(model.SerializeToString())
        getattr(changed.graph, field)[place].CopyFrom(new)
        inputs = [batch(4), batch(chance.choice([9, 70, 300]), compared)]
        try:
            original = session(changed, optimize=False, threads=1)
            expected = [original.run(None, each) for each in inputs]
        except Exception:  # The change does not fit.
            continue
        if all(np.isfinite(array).all() for arrays in expected for array in arrays):
            what = f"{field} {place} is now {new if field == 'node' else new.name}"
            assert_equal_results(rewritten(changed, kind), inputs, expected, tolerance, what)
            if (compared := compared + 1) > 20:
                break
    assert compared > 5


@pytest.mark.parametrize(
    ("body", "opset", "reason"),
    [
        (
            NODES.replace("softcap=2.0", "left_window_size=64").replace("vh, seen", "vh"),
            25,
            "its left_window_size is not -1",
        ),
        (
            f"""{PADDING} {PLACES} size = Cast<to=1>(length) log = Log(size)
            {ATTENTION.replace("Div(products, two)", "Mul(products, log)")}""",
            18,
            "no constant scale or mask",
        ),
        (f"{PADDING} {ATTENTION.replace('<axis=-1>', '')}", 12, ""),
    ],
    ids=["a window", "a scale from the length", "the axis of an older Softmax"],
)
def test_another_attention_keeps_its_nodes(body, opset, reason):
    if IS_OLDER_RUNTIME and opset > 23:
        pytest.skip("this ONNX Runtime lacks the opset")
    if opset < 13:
        body = body.replace("Unsqueeze(real, middle)", "Unsqueeze<axes=[1, 2]>(real)")
    model, inputs = graph(body, "attended", opset), batch(300)
    result, report = onepass.onnx.quantize(model, skip_padding=True)
    assert not [entry for entry in report.fused if entry.kind == "Attention"]
    assert reason in str(report)
    found, expected = (session(each).run(None, inputs)[0] for each in (result, model))
    assert relative_error(found, expected) < 0.04


@pytest.mark.parametrize("skip_padding", [None, True, False])
def test_documents_stay_apart(skip_padding):
    body = f"""keys = Unsqueeze(mask, middle) queries = Transpose<perm=[0, 1, 3, 2]>(keys)
        seen = Equal(queries, keys) added = Where(seen, zero, lowest) {ATTENTION} {LAYER}"""
    model = graph(body, "h")
    inputs = batch(300) | {"mask": np.arange(1200).reshape(4, 300) // 70}
    result, _ = onepass.onnx.quantize(model, skip_padding=skip_padding)
    assert "Softmax" not in {node.op_type for node in result.graph.node}
    found, expected = (session(each).run(None, inputs)[0] for each in (result, model))
    assert relative_error(found, expected) < 0.04


@pytest.mark.parametrize("name", PATTERNS)
def test_an_attribute_that_is_not_known_stops_the_match(name, monkeypatch):
    """Each attribute of the pattern in turn is taken for one that a later opset has added."""
    kind, model = PATTERNS[name]
    pairs = {(n.domain, n.op_type, a.name) for n in model.graph.node for a in n.attribute}
    for domain, op_type, attribute in sorted(pairs):
        with monkeypatch.context() as patch:
            patch.delitem(definitions._KNOWN[domain, op_type], attribute)
            result = rewritten(model, kind)
        has = [n for n in model.graph.node if (n.domain, n.op_type) == (domain, op_type)]
        has = [n.output[0] for n in has if any(a.name == attribute for a in n.attribute)]
        kept = [n for n in result.graph.node if (n.domain, n.op_type) == (domain, op_type)]
        assert {*has} <= {node.output[0] for node in kept}, (op_type, attribute)


def test_a_definition_of_a_later_opset_stops_the_match(monkeypatch):
    monkeypatch.setattr(definitions, "NEWEST_OPSET", 22)
    monkeypatch.setattr(definitions, "_is_newer", definitions._is_newer.__wrapped__)
    result, report = onepass.onnx.fuse(PATTERNS["norm nodes"][1])
    assert [node.op_type for node in result.graph.node] == ["LayerNorm", "RMSNormalization"]
    assert "does not know its definition in opset 23" in str(report)
