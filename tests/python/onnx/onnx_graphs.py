"""Small graphs of each pattern in ONNX's text syntax, over rows `[B, S, 16]` and a padding mask."""

import re

import numpy as np
import onnx

from helpers import normal
from onnx_helpers import model_of

LOWEST = float(np.finfo(np.float32).min)
CONSTANTS = {
    **{name: normal((16, 16), seed=seed) / 3 for seed, name in enumerate(["wq", "wk", "wv", "wo"])},
    "joined": normal((16, 48), seed=4) / 3, "grouped": normal((16, 32), seed=5) / 3,
    "narrow": normal((16, 8), seed=6) / 3, "biases": normal(48, seed=7),
    "gamma": 1 + normal(16, seed=8) / 3, "beta": normal(16, seed=9), "gamma4": 1 + normal(4) / 3,
    "cos_table": np.cos(np.arange(300)[:, None] * [0.3, 0.02]),
    "sin_table": np.sin(np.arange(300)[:, None] * [0.3, 0.02]), "rates": [0.3, 0.02, 0.3, 0.02],
    "split": [0, 0, -1, 4], "join": [0, 0, 16], "parts": [16, 8, 8], "repeat": [1, 1, 2, 1, 1],
    "repeated": [0, 4, -1, 4], "middle": [1, 2], "first": [0], "second": [1], "third": [2],
    "last": [-1], "fourth": [3], "end": [2**63 - 1], "i0": 0, "i1": 1, "back": -1, "window": 2,
    "zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "epsilon": 1e-2, "root2": 2**0.5,
    "largest": 127.0, "low": -1e4, "lowest": LOWEST, "never": -np.inf, "cap": 3.0,
}  # fmt: skip

PLACES = """
    sizes = Shape(mask) length = Gather(sizes, i1) places = Range(i0, length, i1)
    column = Unsqueeze(places, second)"""
KEYS = "real = Cast<to=9>(mask) keys = Unsqueeze(real, middle)"
PADDING = f"{KEYS} ones = Cast<to=1>(keys) gaps = Sub(one, ones) added = Mul(gaps, low)"
WINDOW = f"""{PLACES} {KEYS} offsets = Sub(column, places) distances = Abs(offsets)
    near = LessOrEqual(distances, window) seen = And(near, keys)"""
MASKS = {
    "padding": PADDING,
    "window": f"{WINDOW} added = Where(seen, zero, lowest)",
    "causal": f"""{PLACES} {KEYS} past = LessOrEqual(places, column) seen = And(past, keys)
        added = Where(seen, zero, never)""",
}
HEADS = """
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    q4 = Reshape(q, split) k4 = Reshape(k, split) v4 = Reshape(v, split)
    qh = Transpose<perm=[0, 2, 1, 3]>(q4) vh = Transpose<perm=[0, 2, 1, 3]>(v4)"""
JOIN = "rows = Transpose<perm=[0, 2, 1, 3]>(mixed) attended = Reshape(rows, join)"
ATTENTION = f"""{HEADS} kt = Transpose<perm=[0, 2, 3, 1]>(k4)
    products = MatMul(qh, kt) scaled = Div(products, two) scores = Add(scaled, added)
    weights = Softmax<axis=-1>(scores) blind = IsNaN(weights) safe = Where(blind, zero, weights)
    mixed = MatMul(safe, vh) {JOIN}"""
LAYER = "out = MatMul(attended, wo) total = Add(out, x) h = LayerNormalization(total, gamma, beta)"


def graph(body, outputs, opset=18, **more):
    """`outputs` are names. It has those of `CONSTANTS` that it reads."""
    words = set(re.findall(r"\w+", body))
    constants = {name: value for name, value in (CONSTANTS | more).items() if name in words}
    model = model_of("(float[B, S, 16] x, int64[B, S] mask) => ()", body, opset, **constants)
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split()))
    return model


def batch(length, seed=0):
    """Its sequences have no padding, and padding on the right, on the left and in between."""
    random, places = np.random.default_rng(seed), np.arange(length)
    some = random.integers(1, length // 2 + 1)
    mask = [places >= 0, places < some, places >= length - some, (places % 3 == 1) | (places == 0)]
    return {"x": random.standard_normal((4, length, 16), "f"), "mask": np.array(mask, np.int64)}
