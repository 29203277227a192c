"""rotary from Python, against complex multiplication."""

import numpy as np
import pytest

import onepass


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotated", [6, 20])
def test_batched_and_packed_rows(interleaved, rotated):
    random = np.random.default_rng(0)
    x = random.normal(size=(2, 7, 3, 20)).astype(np.float32)
    angles = random.normal(size=(2, 7, rotated // 2))
    columns = np.arange(rotated)
    a, b = columns.reshape(-1, 2).T if interleaved else columns.reshape(2, -1)
    turned = (x[..., a] + 1j * x[..., b]) * np.exp(1j * angles[:, :, None])
    expected = x.copy()
    expected[..., a], expected[..., b] = turned.real, turned.imag

    options = {"num_heads": 3, "interleaved": interleaved, "rotated": rotated}
    tables = [each(angles).astype(np.float32) for each in (np.cos, np.sin)]
    y = onepass.rotary(x, *tables, **options)
    np.testing.assert_allclose(y, expected, atol=1e-6)
    by_column = [each.repeat(2, -1) if interleaved else np.tile(each, 2) for each in tables]
    assert np.array_equal(onepass.rotary(x, *by_column, **options), y)
    real = random.random((2, 7)) < 0.6
    rows = x[real].reshape(-1, 60)
    packed = onepass.rotary(rows, *tables, real.nonzero()[1], real.sum(1), **options)
    assert np.array_equal(packed.ravel(), y[real].ravel())
