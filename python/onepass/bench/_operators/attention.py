"""attention. Shapes are batch, tokens, heads and head size."""

import math
from functools import partial
from typing import Any

import numpy as np

import onepass
from onepass import _reference as reference
from onepass._reference import Values
from onepass.bench._case import Benchmark, Function, Problem, Products, Random, Shape


def _numpy(heads: int, causal: bool, *arrays: Values) -> Any:
    q, k, v = (a.reshape(*a.shape[:2], heads, -1).swapaxes(1, 2) for a in arrays)
    scores = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[3])
    if causal:
        scores = np.where(np.tri(q.shape[2], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return (weights @ v / weights.sum(3, keepdims=True)).swapaxes(1, 2).reshape(arrays[0].shape)


def _torch(heads: int, causal: bool, torch: Any) -> list[Function]:
    def attend(*arrays: Any) -> Any:
        q, k, v = (a.view(*a.shape[:2], heads, -1).transpose(1, 2) for a in arrays)
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return y.transpose(1, 2).flatten(2)

    return [attend]


def _problem(causal: bool, random: Random, shape: Shape) -> Problem:
    batch, tokens, heads, size = shape
    arrays = {name: random.normal(batch, tokens, heads * size) for name in "qkv"}

    def check(y: Values) -> None:
        q, k, v = (reference.wide(a[:1, :, :size]) for a in arrays.values())
        terms = (np.abs(q) @ np.abs(k).swapaxes(1, 2)).max() / math.sqrt(size)
        slack = 1e-6 * (2 + terms) * np.abs(v).max()
        reference.check(y[:1, :, :size], reference.Expected(_numpy(1, causal, q, k, v), slack))

    products = batch * heads * size * tokens * (tokens + 1 if causal else 2 * tokens)
    options = f"num_heads={heads}, unidirectional={int(causal)}"
    return Problem(
        inputs=arrays,
        weights={},
        ours=partial(onepass.attention, num_heads=heads, causal=causal),
        check=check,
        numpy=partial(_numpy, heads, causal),
        torch=partial(_torch, heads, causal),
        onnx=[f"out0 = com.microsoft.MultiHeadAttention<{options}>(q, k, v)"],
        compiled=lambda _: [],
        products=Products(products, False, 64, 1),
    )


_SHAPES = [(8, 128, 12, 32), (1, 16, 12, 32), (32, 32, 12, 64), (1, 512, 12, 64), (1, 1500, 6, 64)]
_CAUSAL = [(1, 256, 9, 64), (1, 1024, 8, 128)]

BENCHMARKS = [
    Benchmark("attention", partial(_problem, False), _SHAPES, {"float32": 1}, quick=False),
    Benchmark("attention, causal", partial(_problem, True), _CAUSAL, {"float32": 1}, quick=False),
]

SWEEPS: list[Benchmark] = []
