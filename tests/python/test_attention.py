"""attention from Python, against PyTorch's in float64."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import onepass
import onepass.torch
from onepass import TensorSpec

LENGTHS = [5, 0, 80, 1]


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(causal):
    q, k, v = (torch.randn(86, heads * 20) for heads in (6, 2, 2))
    bias = torch.randn(6, 80, 80)
    options = {"num_heads": 6, "num_kv_heads": 2, "causal": causal}
    y = onepass.attention(q, k, v, LENGTHS, bias, **options)
    for found, *rows in zip(*(each.split(LENGTHS) for each in (y, q, k, v)), strict=True):
        length = len(found)
        hidden = torch.full((length, length), -torch.inf if causal else 0).triu(1)
        heads = (each.double().unflatten(1, (-1, 20)).transpose(0, 1) for each in rows)
        mask = (bias[:, :length, :length] + hidden).double()
        expected = scaled_dot_product_attention(*heads, mask, enable_gqa=True)
        torch.testing.assert_close(found, expected.transpose(0, 1).flatten(1).float())
    arrays = [each.numpy() for each in (q, k, v)]
    assert np.array_equal(onepass.attention(*arrays, LENGTHS, bias.numpy(), **options), y)


def test_it_compiles_and_refuses_a_gradient():
    x = torch.randn(86, 8)

    def attend(x):
        return onepass.attention(x, x, x[:, :4], LENGTHS, num_heads=2, scale=0.3)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(x), attend(x))
    with pytest.raises(RuntimeError, match="attention has no gradient"):
        attend(x.requires_grad_()).sum().backward()


def test_inference_and_errors():
    q = TensorSpec((None, 7, 32), "float16")
    v = TensorSpec((3, None, 4, 5), "float32")
    assert onepass.infer("attention", q, q, v, num_heads=4) == ((3, 7, 20), "float16")
    assert onepass.plan("attention", (100, 64), "float32", num_heads=4).scratch_bytes > 0
    x = np.ones((6, 8), np.float32)
    with pytest.raises(ValueError, match="attention: lengths must add up to the 6 tokens"):
        onepass.attention(x, x, x, [2, 3], num_heads=2)
    with pytest.raises(TypeError, match="attention: lengths must hold integers"):
        onepass.attention(x, x, x, np.ones(6, np.float32), num_heads=2)
