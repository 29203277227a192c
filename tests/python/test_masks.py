"""attention's masks and real_tokens, against the formula in float64."""

import numpy as np
import pytest

import onepass
from onepass import _reference as reference

LOWEST = np.finfo(np.float32).min
HIDDEN = [False, -np.inf, LOWEST, -10000.0]
HEADS, TOKENS = 2, 170


def spelled(keeps, hidden, terms=0):
    return keeps if hidden is False else np.where(keeps, terms, hidden).astype(np.float32)


def rows(*shape):
    return np.random.default_rng(0).normal(size=(3, *shape, HEADS, 8)).astype(np.float32)


def pattern(name):
    query, key = np.ogrid[:TOKENS, :TOKENS]
    return {
        "all": np.ones((1, 1), bool),
        "causal": key <= query,
        "window": abs(key - query) <= 20,
        "documents": key // 50 == query // 50,
        "global and local": (abs(key - query) <= 3) | (key == 0) | (key == 169) | (query == 0),
    }[name]


def padding():
    real = np.ones((5, TOKENS), bool)
    real[1, 90:] = real[2, :81] = real[3, 30:133] = real[4] = False
    return real


@pytest.mark.parametrize("hidden", HIDDEN)
@pytest.mark.parametrize("name", ["all", "causal", "window", "documents", "global and local"])
def test_padded_and_packed_rows_have_the_formulas_values_and_equal_bits(name, hidden):
    q, k, v = rows(5, TOKENS)
    real = padding()
    keeps = pattern(name) & real[:, None, None]
    mask = spelled(keeps, hidden)
    y = onepass.attention(q, k, v, num_heads=HEADS, mask=mask)
    reference.check(y, reference.attention(q, k, v, mask=mask))
    assert np.array_equal(y[real], onepass.attention(q, k, v, num_heads=HEADS, mask=keeps)[real])
    assert np.array_equal(onepass.real_tokens(mask), real)
    packed = (each[real].reshape(-1, HEADS * 8) for each in (q, k, v))
    found = onepass.attention(*packed, real.sum(1), None, real.nonzero()[1], num_heads=2, mask=mask)
    assert np.array_equal(found.ravel(), y[real].ravel())


@pytest.mark.parametrize("hidden", HIDDEN[1:])
def test_a_bias_inside_the_mask_gives_the_bits_of_each_sequence_alone(hidden):
    q, k, v = rows(5, TOKENS)
    real = padding()
    k[~real & real.any(1, keepdims=True)] = np.nan
    bias = np.random.default_rng(1).normal(size=(HEADS, TOKENS, TOKENS)).astype(np.float32)
    mask = spelled(real[:, None, None], hidden, bias)
    y = onepass.attention(q, k, v, num_heads=HEADS, mask=mask, softcap=2.0)
    for index, own in enumerate(real):
        alone = (each[index, own][None] for each in (q, k, v))
        expected = onepass.attention(*alone, bias=bias[:, own][..., own], num_heads=2, softcap=2.0)
        assert np.array_equal(y[index, own], expected[0])


def test_a_real_token_that_weighs_hidden_keys_needs_them_all():
    keeps = np.tril(np.ones((2, 1, 4, 4), bool)) & np.array([False, True, True, False])
    keeps[1, 0, 1] = False
    some, every = [False, True, True, False], [True] * 4
    for hidden, second in zip(HIDDEN, [some, some, every, every], strict=True):
        assert onepass.real_tokens(spelled(keeps, hidden)).tolist() == [some, second]
    first, last = np.eye(4, dtype=bool)[[0, 3], None]
    mask = spelled(keeps[:1], LOWEST)
    assert onepass.real_tokens(mask, last).tolist() == [[False, True, True, True]]
    assert onepass.real_tokens(mask, first).tolist() == [every]
    assert onepass.real_tokens(np.array(True)).tolist() == [[True]]
