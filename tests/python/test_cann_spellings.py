"""The spellings of CANN's operators, beside our own."""

import numpy as np
import pytest

import onepass
from onepass import TensorSpec


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("theirs", "ours"), [("UNIDIRECTIONAL", "forward"), ("REDIRECTIONAL", "reverse")]
)
def test_directions(theirs, ours):
    arrays = noise(5, 2, 3), noise(3, 16), noise(4, 16)
    a, b = (onepass.dynamic_rnn_v2(*arrays, direction=name).y for name in (theirs, ours))
    np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("options", [{}, {"rotate": True}, {"dst_type": "int4"}])
@pytest.mark.parametrize("shape", [(2, 3, 5, 34), (5, 34)])
@pytest.mark.parametrize("strided", [False, True])
def test_a_gamma_over_several_axes_makes_them_one_row(shape, options, strided):
    x = noise(*shape[:-1], 2 * 34)[..., 1:35] if strided else noise(*shape)
    gamma, beta = noise(5, 34), noise(5, 35)[:, 1:]

    def run(row):
        rows, scale, shift = x.reshape(*shape[:-2], *row), gamma.reshape(row), beta.reshape(row)
        return onepass.add_rms_norm_dynamic_quant(
            rows, rows, scale, smooth_scale1=scale, smooth_scale2=shift, beta=shift, **options
        )

    result = run((5, 34))
    assert (result.scale1.shape, result.y1.shape[:-1]) == (shape[:-2], shape[:-1])
    for actual, expected in zip(result, run((170,)), strict=True):
        np.testing.assert_array_equal(actual.ravel(), expected.ravel())


def test_such_a_gamma_tells_the_sizes_that_it_covers():
    x, gamma = TensorSpec((None, 7, None, None), "float16"), TensorSpec((5, 34), "float16")
    result = onepass.infer("add_rms_norm_dynamic_quant", x, x, gamma)
    assert (result[0].shape, result[5].shape) == ((None, 7, 5, 34), (None, 7))


@pytest.mark.parametrize(
    ("gamma", "beta", "cause"),
    [((2, 3, 4), None, "gamma"), ((2, 4), None, "gamma"), ((3, 4), (4,), "beta")],
)
def test_parameters_must_have_the_shape_of_a_row(gamma, beta, cause):
    with pytest.raises(ValueError, match=f"{cause} must have"):
        onepass.add_rms_norm_dynamic_quant(
            noise(3, 4), None, noise(*gamma), beta=beta and noise(*beta)
        )
