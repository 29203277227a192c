"""nn.MultiheadAttention with its joined Q, K and V weight in int8."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from onepass.torch import quantize
from torch_helpers import kernel_calls, randomized

pytestmark = pytest.mark.usefixtures("no_grad")
DATA = Path(__file__).parents[1] / "data"
Q, K, V = (torch.linspace(-2, 3, 96).mul(step).sin().view(3, 4, 8) for step in (7, 11, 13))


def error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def twins(**options):
    stock = randomized(nn.MultiheadAttention(8, 2, **options))
    model = copy.deepcopy(stock)
    return stock.double(), model, quantize(model)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"bias": False}])
@pytest.mark.parametrize(("inputs", "products"), [((Q, Q, Q), 2), ((Q, K, K), 3), ((Q, K, V), 4)])
def test_self_and_cross_attention_run_in_int8(inputs, products, options, mode):
    stock, model, report = twins(**options)
    assert report.int8_weights == 4 * 8 * 8
    with mode(), kernel_calls() as calls:
        found = model(*inputs)
    assert calls == ["quantized_linear"] * products
    for ours, exact in zip(found, stock(*(x.double() for x in inputs)), strict=True):
        assert error(ours.detach(), exact) < 0.02


def test_a_third_of_the_weight_has_the_bits_of_the_whole():
    stock, model, _ = twins()
    weight, bias, x = model.in_proj_weight, model.in_proj_bias, Q.transpose(0, 1)
    with kernel_calls() as calls:
        whole = functional.linear(x, weight, bias)
        parts = [
            functional.linear(x, *pair) for pair in zip(weight.chunk(3), bias.chunk(3), strict=True)
        ]
    assert calls == ["quantized_linear"] * 4
    assert torch.equal(torch.cat(parts, -1), whole)
    # Another part's bias is no reason to go wrong, and other parts are dequantized.
    exact = functional.linear(x.double(), stock.in_proj_weight[8:16], stock.in_proj_bias[:8])
    assert error(functional.linear(x, weight.chunk(3)[1], bias.chunk(3)[0]), exact) < 0.02
    for sizes in (8, [8, 16], [5, 19]):
        assert torch.equal(torch.cat(weight.split(sizes)), weight + 0)


def test_compiled_cross_attention_stays_in_int8():
    _, model, _ = twins(batch_first=True)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(Q, K, K)
    with kernel_calls() as calls:
        found = compiled(Q, K, K)[0]
    assert calls == ["quantized_linear"] * 3
    assert error(found, model(Q, K, K)[0]) < 1e-5


def test_calibration_sees_the_keys_too():
    stock = randomized(nn.MultiheadAttention(8, 2))
    model, query = copy.deepcopy(stock), Q * torch.tensor([1e-6, 1.0] * 4)
    quantize(model, calibration=[{"value": V, "key": K, "query": query}])
    assert error(model(query, K, V)[0], stock(query, K, V)[0]) < 0.02
    assert model.state_dict()["in_proj_weight"].dtype == torch.int8


def test_its_child_follows_a_change_of_type():
    stock, model, _ = twins()
    x = Q.bfloat16()
    assert error(model.bfloat16()(x, x, x)[0], stock(*[Q.double()] * 3)[0]) < 0.04


@pytest.mark.parametrize(
    ("options", "words"), [({"kdim": 4}, "different widths"), ({"add_bias_kv": True}, "adds a key")]
)
def test_other_forms_stay_in_float(options, words):
    (entry,) = twins(**options)[2].left_in_float
    assert words in entry.detail


def stored_model():
    return nn.TransformerDecoderLayer(8, 2, 12).eval()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("name", "dtype"), [("float", torch.float32), ("int8", torch.int8)])
def test_stored_files_load_as_they_were_saved(name, dtype, device):
    """0.1.0 left the joined weight in float."""
    state = safetensors.torch.load_file(DATA / f"attention_{name}_v1.safetensors")
    expected = state.pop("result")
    with torch.device(device):
        loaded = stored_model()
    quantize(loaded)
    loaded.load_state_dict(state, assign=device == "meta")
    assert state["self_attn.in_proj_weight"].dtype == dtype
    for model in (loaded, pickle.loads((DATA / f"attention_{name}_v1.pickle").read_bytes())):
        torch.testing.assert_close(dict(model.state_dict()), state, atol=0, rtol=0)
        assert error(model(Q, K), expected) < 0.01


def test_a_float_checkpoint_is_quantized_as_it_loads():
    stock, model = stored_model(), stored_model()
    quantize(model)
    model.load_state_dict(stock.state_dict())
    quantize(stock)
    assert torch.equal(model(Q, K), stock(Q, K))
