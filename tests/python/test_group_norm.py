"""group_norm in both layouts."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import onepass
from helpers import FLOAT_TYPES, SEEDS, assert_close, assert_same_bits, f32, normal
from onepass import _reference as reference


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


@pytest.fixture(params=[np.ascontiguousarray, channels_last], ids=["first", "last"])
def layout(request):
    return request.param


@pytest.mark.usefixtures("target")
class TestKnownFaults:
    def test_a_large_mean_does_not_cancel(self, layout):
        y = onepass.group_norm(layout(f32([40000, 40001, 40002, 40003]).reshape(1, 2, 1, 2)), 1)
        assert_close(y.ravel(), [-1.341635, -0.447212, 0.447212, 1.341635])

    def test_one_element_a_group_gives_beta(self):
        beta = normal(27, seed=1)
        assert (onepass.group_norm(normal((7, 27)), 27, None, beta) == beta).all()

    def test_a_group_size_that_is_no_power_of_two(self):
        y = onepass.group_norm(np.arange(6, dtype=np.float32).reshape(1, 6, 1), 2)
        assert_close(y.ravel(), [-1.224736, 0, 1.224736] * 2)

    def test_the_output_keeps_the_layout(self, layout):
        x = layout(normal((4, 32, 24, 24)))
        assert onepass.group_norm(x, 8).strides == x.strides
        tensor = torch.from_numpy(x)
        assert onepass.group_norm(tensor, 8).stride() == tensor.stride()

    def test_bits_do_not_follow_the_batch(self, layout, dtype):
        x = layout(normal((5, 48, 40, 40), dtype))
        alone = [onepass.group_norm(x[i : i + 1], 6, activation="silu") for i in range(5)]
        assert_same_bits(onepass.group_norm(x, 6, activation="silu"), np.concatenate(alone))


@pytest.mark.usefixtures("target")
@given(
    st.integers(1, 5),
    st.integers(1, 20),
    st.lists(st.integers(1, 9), max_size=3),
    FLOAT_TYPES,
    st.sampled_from([None, "silu", "gelu", "gelu_tanh", "quick_gelu", "relu"]),
    st.sampled_from([0, 1e4]),
    SEEDS,
)
def test_random_calls(layout, groups, members, pixels, dtype, activation, mean, seed):
    channels = groups * members
    x = layout(normal((2, channels, *pixels), dtype, seed, mean))
    gamma, beta, bias = (
        normal(channels, dtype, 1),
        normal((2, channels), "float32", 2),
        normal((2, channels), dtype, 3),
    )
    options = {"bias": bias, "epsilon": 1e-3, "gamma_offset": 1, "activation": activation}
    y = onepass.group_norm(x, groups, gamma, beta, **options)
    reference.check(y, reference.group_norm(x, groups, gamma, beta, **options))
    assert onepass.group_norm(x, groups, gamma, beta, **options, out=x) is x
    assert_same_bits(x, y)


def test_a_huge_group_far_from_zero(layout):
    x = layout(np.random.default_rng(0).standard_normal((1, 8, 2048, 2048), np.float32) + 1e4)
    y, mean, variance = onepass.group_norm(x, 1, return_stats=True)
    exact_mean, exact_variance = x.mean(dtype=np.float64), x.var(dtype=np.float64)
    assert abs(mean[0, 0] - exact_mean) <= reference.ulp(exact_mean, "float32") + 1e-6
    assert abs(variance[0, 0] / exact_variance - 1) <= 1e-5
    for channel in range(8):
        unit = (reference.wide(x[0, channel]) - exact_mean) / np.sqrt(exact_variance + 1e-5)
        reference.check(y[0, channel], reference.affine(unit, f32(1), f32(0)))


def test_one_group_is_layer_norm(layout):
    x = layout(normal((3, 10, 17, 9), mean=5))
    for ours, theirs in zip(
        onepass.group_norm(x, 1, return_stats=True),
        onepass.layer_norm(x, axis=1, return_stats=True),
        strict=True,
    ):
        assert_close(ours.reshape(theirs.shape), theirs)


def test_agreement_with_pytorch(layout):
    x, gamma, beta = (
        torch.from_numpy(a)
        for a in (layout(normal((3, 10, 17, 9))), normal(10, seed=1), normal(10, seed=2))
    )
    torch.testing.assert_close(
        onepass.group_norm(x, 10, gamma, beta),
        torch.nn.functional.instance_norm(x, weight=gamma, bias=beta),
    )
    torch.testing.assert_close(
        onepass.group_norm(x, 5, gamma, beta, activation="silu"),
        torch.nn.functional.silu(torch.group_norm(x, 5, gamma, beta)),
    )


def test_empty_tensors():
    assert onepass.group_norm(normal((0, 4, 3)), 2).shape == (0, 4, 3)
    y, _, variance = onepass.group_norm(normal((2, 4, 0)), 2, bias=normal(4), return_stats=True)
    assert y.shape == (2, 4, 0)
    assert np.isnan(variance).all()


@pytest.mark.parametrize(
    ("shape", "arguments", "options", "text"),
    [
        ((2, 30, 4), [4], {}, "num_groups must divide the 30 channels of x, got 4"),
        ((2, 30, 4), [0], {}, "num_groups must be positive, got 0"),
        ((2, 30, 4), [3, normal(3)], {}, r"gamma must have shape \[30\], got \[3\]"),
        (
            (2, 30, 4),
            [3, None, normal((3, 30))],
            {},
            r"beta must have shape \[2, 30\], got \[3, 30\]",
        ),
        (
            (2, 30, 4),
            [3],
            {"bias": normal((2, 30, 1))},
            r"bias must have shape \[30\] or \[2, 30\]",
        ),
        ((2, 30, 4), [3], {"activation": "sigmoid"}, "activation must be none, silu"),
        ((30,), [3], {}, r"x must be \[N, C, \*\] with 2 to 5 axes"),
    ],
)
def test_bad_arguments(shape, arguments, options, text):
    out = np.full(shape, 7, np.float32)
    with pytest.raises(ValueError, match=f"^group_norm: {text}"):
        onepass.group_norm(normal(shape), *arguments, **options, out=out)
    assert (out == 7).all()
