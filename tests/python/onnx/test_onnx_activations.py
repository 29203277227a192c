"""An activation is known by its operations and constants, so no floor, cap or bump is lost."""

import math

import numpy as np
import onnx
import pytest

import onepass.onnx
from helpers import normal
from onnx_helpers import model_of, session

CONSTANTS = {
    "zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "cubic": 0.044715,
    "root": math.sqrt(2), "inverse": math.sqrt(0.5), "slope": 0.7978845608, "twice": 1.5957691216,
    "tiny": 1e-8, "tiniest": 1e-30, "huge": 3e38, "nearly": 1.0000002, "magic": 12582912.0,
    "quick": 1.702, "spot": 0.0625, "narrow": -1e6,
}  # fmt: skip
ERF = "u = Div(s, root) e = Erf(u) f = Add(e, one) g = Mul(s, f) a = Mul(g, half)"
CUBIC = "c = Pow(s, three) p = Mul(cubic, c) i = Add(s, p)"


def through_a_layer(body):
    """The activation that the int8 layer takes over, if it is all of the body, and the model."""
    signature = "(float[N, 8] x) => (float[N, 8] a)"
    model = model_of(signature, f"s = MatMul(x, w) {body}", 20, w=normal((8, 8)), **CONSTANTS)
    quantized = onepass.onnx.quantize(model)[0]
    (node,) = (node for node in quantized.graph.node if node.domain)
    found = [onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == "activation"]
    return found[0].decode() if found and node.output == ["a"] else None, quantized


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("gelu", "a = Gelu(s)"),
        ("gelu", ERF),
        ("gelu", "r = Sqrt(two) " + ERF.replace("root", "r")),
        ("gelu", "u = Mul(inverse, s) e = Erf(u) h = Div(s, two) g = Mul(h, e) a = Add(h, g)"),
        ("gelu_tanh", 'a = Gelu<approximate="tanh">(s)'),
        (
            "gelu_tanh",
            f"{CUBIC} u = Mul(i, slope) t = Tanh(u) f = Add(one, t) h = Mul(half, f) a = Mul(s, h)",
        ),
        ("gelu_tanh", f"{CUBIC} u = Mul(i, twice) f = Sigmoid(u) a = Mul(s, f)"),
        (
            "gelu_tanh",
            """p = Mul(s, cubic) q = Mul(p, s) i = Add(q, one) r = Mul(s, slope) u = Mul(r, i)
            t = Tanh(u) f = Add(t, one) h = Mul(s, half) a = Mul(h, f)""",
        ),
        ("silu", "f = Sigmoid(s) a = Mul(f, s)"),
        ("silu", "n = Neg(s) e = Exp(n) d = Add(one, e) a = Div(s, d)"),
        ("silu", "h = Mul(s, half) t = Tanh(h) k = Div(s, two) p = Mul(k, t) a = Add(h, p)"),
        ("quick_gelu", "u = Mul(quick, s) f = Sigmoid(u) a = Mul(s, f)"),
        ("relu", "a = Max(zero, s)"),
        ("relu", "a = Clip(s, zero)"),
        ("relu", "b = Abs(s) c = Add(b, s) a = Div(c, two)"),
        ("sigmoid", "n = Neg(s) e = Exp(n) d = Add(e, one) a = Reciprocal(d)"),
        (None, "a = Clip(s, tiny)"),
        (None, "a = Max(s, tiniest)"),
        (None, "a = Clip(s, zero, huge)"),
        (None, "r = Relu(s) a = Add(r, tiny)"),
        (None, "r = Relu(s) a = Mul(r, nearly)"),
        (None, "r = Relu(s) leak = Mul(s, tiniest) a = Add(r, leak)"),
        (None, "r = Relu(s) up = Add(r, magic) a = Sub(up, magic)"),
        (None, "r = Relu(s) up = Add(r, two) a = Sub(up, two)"),
        (None, "r = Relu(s) up = Mul(r, huge) a = Div(up, huge)"),
        (None, "f = Sigmoid(s) a = Clip(f, tiny, one)"),
        (None, "f = Sigmoid(s) g = Max(f, tiny) a = Mul(s, g)"),
        (None, ERF.replace("one", "nearly")),
        (
            None,
            """d = Sub(s, spot) q = Mul(d, d) n = Mul(q, narrow) bump = Exp(n) r = Relu(s)
            a = Add(r, bump)""",
        ),
    ],
)
def test_only_the_activation_itself_goes_into_a_layer(name, body):
    assert through_a_layer(body)[0] == name


@pytest.mark.parametrize("floor", ["tiny", "tiniest"])
def test_a_floor_stays(floor):
    quantized = through_a_layer(f"a = Clip(s, {floor})")[1]
    (found,) = session(quantized).run(None, {"x": normal((16, 8), seed=1)})
    assert found.min() == np.float32(CONSTANTS[floor])
