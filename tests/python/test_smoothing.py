"""The factors that calibration gives an int8 layer."""

import numpy as np

import onepass
from onepass._suitability import Observed, calibrated_scale, survey

WIDTH = 256
WEIGHT = np.random.default_rng(0).standard_normal((128, WIDTH), np.float32)


def normal_rows():
    return np.random.default_rng(1).standard_normal((64, WIDTH), np.float32)


def scale_for(maxima, rows):
    seen = Observed(WIDTH)
    seen.add(maxima, rows)
    return calibrated_scale([survey(WEIGHT, None).sizes], [seen])


def error(rows, scale):
    expected = rows.astype(np.float64) @ WEIGHT.T
    found = onepass.QuantizedLinear(WEIGHT, smooth_scale=scale, rotate=True)(rows)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_one_huge_token_costs_the_others_less_than_under_maxima_alone():
    rows = normal_rows()
    rows[0, :8] = 1000
    maxima = np.abs(rows).max(0)
    scale = scale_for(maxima, rows)
    by_maxima = onepass.smoothing_scale(WIDTH, maxima, np.abs(WEIGHT).max(0))
    assert error(rows[1:], scale) < 0.6 * error(rows[1:], by_maxima)
    assert error(rows[:1], scale) < 0.6 * error(rows[:1], onepass.smoothing_scale(WIDTH))


def test_a_large_channel_that_is_silent_in_the_kept_rows_is_not_amplified():
    rows = normal_rows()
    rows[:, 0] = 0
    maxima = np.abs(rows).max(0)
    maxima[0] = 100
    factors = np.abs(scale_for(maxima, rows))
    assert factors[0] < factors[1:].min()


def test_samples_of_zeros_leave_the_factors_without_data():
    zeros = np.zeros((1, WIDTH), np.float32)
    np.testing.assert_array_equal(scale_for(zeros[0], zeros), onepass.smoothing_scale(WIDTH))
