"""Random heads after an encoder give all their values right, whatever padding is skipped."""

import random
import re

import numpy as np
import pytest
import torch
from torch import nn

import onepass.onnx
from helpers import normal
from onepass.onnx._model.zeros import promises
from onnx_encoders import INPUTS, Encoder, export, is_packed
from onnx_graphs import ATTENTION, LAYER, MASKS, batch, graph
from onnx_helpers import relative_error, session

CONSTANTS = {
    "filters": normal((16, 16, 3), seed=1) / 7, "w": normal((2, 32, 16), seed=2) / 4,
    "r": normal((2, 32, 8), seed=3) / 3, "flat": [-1, 16], "some": [0, -1, 2], "whole": [0, 0, -1],
    "reverse": [-(2**63)], "both": [0, 1], "starts": [1, -2], "ends": [3, 99],
}  # fmt: skip
FROM_MASK = """flags = Cast<to=9>(mask) flag = Unsqueeze(flags, last) weight = Cast<to=1>(flag)
    counts = ReduceSum<keepdims=0>(mask, second) final = Sub(counts, i1) others = Not(flag)"""
# Each makes Y of X, and its own values start with _. These treat each token alone.
TOKEN_WISE = [
    "_m = MatMul(X, wq) Y = Tanh(_m)",
    "_s = Sin(x) _c = CastLike(X, _s) _t = CastLike(two, X) _p = Mul(_c, _t) Y = Softmax(_p)",
    "_n = ReduceL2(X, last) _s = Shape(X) _e = Expand(_n, _s) Y = Div(X, _e)",
    "_t = Transpose<perm=[1, 0, 2]>(X) _n = LpNormalization(_t) _u = Div(_n, _n) _p = Mul(_u, _n)"
    " Y = Transpose<perm=[1, 0, 2]>(_p)",
    "_s = Shape(X) _f = Reshape(X, flat) _g = Gemm(_f, wk, beta) Y = Reshape(_g, _s)",
    "_a, _b = Split<axis=2, num_outputs=2>(X) Y = Concat<axis=-1>(_b, _a)",
    "_s = Sin(x) Y = Add(X, _s)",
    "_g = Unsqueeze(gamma, both) _m = ReduceMax(X, third) _p = Mul(_g, X) Y = Sub(_p, _m)",
    "_a = Slice(X, first, third, third) _b = Slice(X, third, end, last) Y = Concat<axis=2>(_b, _a)",
    "_f = Gather<axis=1>(X, first) Y = Add(X, _f)",
]
MIXING = [
    "_t = Transpose<perm=[0, 2, 1]>(X) _c = Conv<pads=[1, 1]>(_t, filters)"
    " Y = Transpose<perm=[0, 2, 1]>(_c)",
    """_t = Transpose<perm=[1, 0, 2]>(X)
    _l = LSTM<hidden_size=8, direction="bidirectional">(_t, w, r)
    _u = Transpose<perm=[2, 0, 1, 3]>(_l) Y = Reshape(_u, whole)""",
    "Y = CumSum(X, i1)",
    "Y = Softmax<axis=1>(X)",
    "_m = ReduceMean(X, first) Y = Sub(X, _m)",
    "_s = Shape(X) _t = Transpose<perm=[1, 0, 2]>(X) Y = Reshape(_t, _s)",
    "Y = Slice(X, last, reverse, second, last)",
]
SELECTING = [
    "Y = Gather<axis=1>(X, i0)",
    "Y = Gather<axis=-2>(X, back)",
    "Y = Gather<axis=1>(X, some)",
    "Y = Gather<axis=1>(X, final)",
    "Y = Slice(X, second, fourth, second)",
    "Y = Slice(X, starts, ends, both)",
    "_f = Reshape(X, flat) Y = Gather(_f, counts)",
    "_i = Unsqueeze(final, last) Y = GatherND<batch_dims=1>(X, _i)",
    "_i = Unsqueeze(final, middle) Y = GatherElements<axis=1>(X, _i)",
    "_p = Mul(X, weight) Y = ReduceSum(_p, second)",
    "_s = Shape(X) _e = Expand(weight, _s) _p = Mul(_e, X) Y = ReduceMean(_p, second)",
    "_w = Sub(one, weight) _p = Mul(X, _w) Y = ReduceSum(_p, second)",
    "_s = Sin(x) _w = Relu(_s) _p = Mul(X, _w) Y = ReduceSum(_p, second)",
    "_p = Where(flag, X, low) Y = ReduceMax(_p, second)",
    "_p = Where(others, low, X) Y = ReduceMax(_p, second)",
    "_p = Where(flag, low, X) Y = ReduceMin(_p, second)",
    "_w = Transpose<perm=[0, 2, 1]>(weight) Y = MatMul(_w, X)",
]
READING_ALL = [
    "Y = ReduceMean(X, second)",
    "Y = ReduceMax(X, both)",
    "_p = Add(X, weight) Y = ReduceSum(_p, second)",
    "_g = Greater(X, zero) _p = Where(_g, X, zero) Y = ReduceSum(_p, second)",
    "_s = Gather<axis=2>(X, i0) _i = ArgMax<axis=1, keepdims=0>(_s) Y = Gather<axis=1>(X, _i)",
    "_t = Transpose<perm=[0, 2, 1]>(X) Y = MatMul(_t, X)",
    "Y = Gather(X, i1)",
    """_c = Constant<value=bool {1}>() Y = If(_c) <
        then_branch = yes () => (float[] _a) { _a = ReduceSum(X, second) },
        else_branch = no () => (float[] _b) { _b = ReduceMax(X, second) }>""",
]
PER_TOKEN = [
    "Y = Identity(X)",
    "Y = Gather<axis=2>(X, i1)",
    "Y = Transpose<perm=[1, 0, 2]>(X)",
    "Y = Reshape(X, flat)",
    "_s = Gather<axis=2>(X, i0) _w = Cast<to=1>(mask) _p = Add(_s, _w) Y = Sigmoid(_p)",
]


def with_heads(kind, heads):
    """Each head is a list of steps."""
    body, outputs = [MASKS[kind], ATTENTION, LAYER, FROM_MASK], []
    for number, steps in enumerate(heads):
        x = "h"
        for index, step in enumerate(steps):
            y = f"y{number}x{index}"
            own = re.sub(r"\b_(\w+)", rf"{y}\1", step)
            body.append(re.sub(r"\bY\b", y, re.sub(r"\bX\b", x, own)))
            x = y
        outputs.append(x)
    model = graph(" ".join(body), " ".join(dict.fromkeys(outputs)), **CONSTANTS)
    model.graph.output[0].doc_string = "\n".join(body[4:])
    return model


def with_promised_zeros(model, name, right, mask):
    if name not in (promised := promises(model)):
        return right
    real = {(0, 1): mask, (1, 0): mask.T, (0, 0): mask.ravel()}[promised[name].axes]
    return np.where(real.reshape(*real.shape, *[1] * (right.ndim - real.ndim)), right, 0)


def check(model, inputs, change, tolerance):
    """Returns whether the rows were packed, and the outputs that have zeros, for each option."""
    expected, packed, zeroed = session(model, optimize=False, threads=1).run(None, inputs), {}, {}
    for option in (None, True, False):
        result, report = change(model, skip_padding=option)
        packed[option], zeroed[option] = is_packed(report), {*promises(result)}
        results = session(result, threads=1).run(None, inputs)
        for output, found, right in zip(model.graph.output, results, expected, strict=True):
            right = with_promised_zeros(result, output.name, right, inputs["mask"])
            what = option, model.graph.output[0].doc_string
            assert found.shape == right.shape, what
            assert not (found.any() or right.any()) or relative_error(found, right) < tolerance, (
                what
            )
    assert (zeroed[None], zeroed[False], packed[False]) == (set(), set(), False)
    return packed, zeroed[True]


@pytest.mark.parametrize("seed", range(60))
def test_random_heads(seed):
    chance = random.Random(seed)
    endings = [*SELECTING, *READING_ALL, *PER_TOKEN]
    heads = [
        [*chance.choices(TOKEN_WISE * 2 + MIXING, k=chance.randint(0, 2)), ending]
        for ending in [endings[seed % len(endings)], *chance.sample(endings, chance.randint(0, 1))]
    ]
    steps = {step for head in heads for step in head}
    model = with_heads(chance.choice(sorted(MASKS)), heads)
    inputs = batch(chance.choice([6, 19, 70]), seed)
    for value in model.graph.input:  # Some models have a fixed batch, or a fixed length.
        for axis in [(), (), (0,), (1,), (0, 1)][seed % 5]:
            value.type.tensor_type.shape.dim[axis].dim_value = inputs["mask"].shape[axis]
    # A maximum's place can move with the rounding of int8.
    is_int8 = seed % 3 == 0 and not any("ArgMax" in step for step in steps)
    change, tolerance = (onepass.onnx.quantize, 0.05) if is_int8 else (onepass.onnx.fuse, 1e-4)
    packed, zeroed = check(model, inputs, change, tolerance)
    if steps.isdisjoint(MIXING[:-1] + READING_ALL):
        assert packed[True]
        assert packed[None] == steps.isdisjoint(PER_TOKEN) or MIXING[-1] in steps
    for output, head in zip(model.graph.output, heads, strict=True):
        assert (output.name in zeroed) == (head[-1] in PER_TOKEN and {*head}.isdisjoint(MIXING))


class Pooled(Encoder):
    def __init__(self, name, pool):
        super().__init__(name, "eager")
        self.pool, self.layer = pool, nn.Linear(48, 8)

    def forward(self, ids, mask):
        return self.pool(self, super().forward(ids, mask), mask)


def mean_by_mask(_, hidden, mask):
    weights = mask.unsqueeze(-1).expand(hidden.size()).float()
    return nn.functional.normalize((hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "pool"),
    [
        ("Bert", mean_by_mask),
        ("ModernBert", lambda own, hidden, _: own.layer(hidden[:, 0, :])),
        ("Qwen3", lambda _, hidden, mask: hidden[torch.arange(mask.shape[0]), mask.sum(1) - 1]),
        ("Bert", lambda own, h, mask: (own.layer(h).relu().log1p() * mask[..., None]).amax(1)),
    ],
    ids=["a mean", "the first token", "the last token", "a maximum"],
)
def test_exported_poolings_skip_the_padding_by_default(name, pool):
    packed, zeroed = check(export(Pooled(name, pool), INPUTS), INPUTS, onepass.onnx.fuse, 1e-5)
    assert (packed[None], zeroed) == (True, set())
