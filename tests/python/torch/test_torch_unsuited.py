"""A layer that int8 would ruin is made safe or stays in float, with samples and without."""

import copy

import pytest
import torch
from torch import nn

from onepass.torch import fuse, quantize
from unsuited_layers import SIZES, fourier_basis, mel_bank, raw_features, spectra, tones

pytestmark = pytest.mark.usefixtures("no_grad")
SAMPLES = pytest.mark.parametrize("with_samples", [False, True])


def linear(weight, bias=None):
    layer = nn.Linear(*weight.shape[::-1], bias=bias is not None)
    layer.load_state_dict(
        {"weight": torch.tensor(weight)} | ({} if bias is None else {"bias": torch.tensor(bias)})
    )
    return layer


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def quantized(model, x, with_samples=False):
    """The results in float and in int8, and the report."""
    expected = model(x)
    report = quantize(model, calibration=[(x,)] if with_samples else None)
    return expected, model(x), report


def reasons(report):
    return " ".join(entry.detail for entry in report.left_in_float)


@SAMPLES
@pytest.mark.parametrize(
    ("weight", "x", "reason"),
    [(mel_bank(), spectra(), "one sign"), (fourier_basis(), tones(), "sinusoids")],
    ids=["mel", "fourier"],
)
def test_a_filter_bank_stays_in_float(weight, x, reason, with_samples):
    expected, found, report = quantized(linear(weight), torch.tensor(x), with_samples)
    assert torch.equal(found, expected)
    assert reason in reasons(report)


@SAMPLES
@pytest.mark.parametrize(("width", "outputs"), [(8, 64), (8, 1), (13, 4), (300, 300)])
def test_raw_features_are_balanced(width, outputs, with_samples):
    x, weight = raw_features(width, outputs)
    model = nn.Sequential(linear(weight), nn.Linear(outputs, 300, bias=False))
    expected, found, report = quantized(model, torch.tensor(x), with_samples)
    assert error(found, expected) < 0.03
    assert len(report.quantized) == 2
    assert list(report.errors) == (["0", "1"] if with_samples else [])
    assert all(each < 0.02 for each in report.errors.values())


def test_a_feature_without_weights_may_be_huge():
    x, layer = torch.randn(32, 16), nn.Linear(16, 32)
    x[:, 3], layer.weight[:, 3] = 1.7e9, 0
    expected, found, _ = quantized(layer, x)
    assert error(found, expected) < 0.02


def test_a_mean_that_the_bias_takes_away():
    layer = nn.Linear(8, 64)
    layer.bias.copy_(-2000 * layer.weight.sum(1))
    expected, found, report = quantized(layer, 2000 + torch.randn(32, 8))
    assert torch.equal(found, expected)
    assert "far from zero" in reasons(report)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64) for _ in range(4))
        for layer, power in ((self.q, 0.9), (self.k, 1.0), (self.v, 0.8)):
            layer.weight[:, :4] *= 1e-3**power


def test_layers_that_read_the_same_rows_share_their_factors():
    quantize(model := Projections())
    q, k, v, out = (layer.state_dict()["smooth_scale"] for layer in model.children())
    assert torch.equal(q, k)
    assert torch.equal(q, v)
    assert q[:4].abs().max() < 0.01
    assert torch.equal(out.abs(), torch.ones(64))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize("change", [quantize, lambda model: fuse(model, quantize="int8")])
def test_a_recurrent_layer_on_raw_features_stays_in_float(kind, change):
    layer, x = kind(8, 16), torch.tensor(raw_features()[0])
    next(layer.parameters()).div_(torch.tensor(SIZES))
    expected = layer(x)
    assert "very different sizes" in reasons(change(layer))
    torch.testing.assert_close(layer(x), expected)


class Hidden(nn.Module):
    """Nothing in its weights tells that its inputs share a large part, which the first cancels."""

    def __init__(self):
        super().__init__()
        self.first, self.lstm, self.last = nn.Linear(32, 32), nn.LSTM(32, 32), nn.Linear(32, 32)
        for weight in (self.first.weight, self.lstm.weight_ih_l0):
            weight.data -= weight.mean(1, keepdim=True)

    def forward(self, x):
        return self.last(self.first(x) + self.lstm(x)[0])


def test_samples_show_what_the_weights_do_not_and_the_state_loads_anywhere():
    model, x = Hidden(), 1000 + torch.randn(20, 32)
    other = copy.deepcopy(model)
    expected, found, report = quantized(model, x, with_samples=True)
    assert error(found, expected) < 0.02
    assert [entry.name for entry in report.left_in_float] == ["first", "lstm"]
    assert "on the sample inputs" in reasons(report)
    with torch.device("meta"):
        assigned, emptied = Hidden(), Hidden()
    for empty in (assigned, emptied, other):
        quantize(empty)
    assigned.load_state_dict(model.state_dict(), assign=True)
    emptied.to_empty(device="cpu").load_state_dict(model.state_dict())
    other.load_state_dict(model.state_dict())
    assert all(torch.equal(again(x), found) for again in (assigned, emptied, other))


def test_samples_show_that_small_differences_would_drown():
    expected, found, report = quantized(nn.Linear(8, 64), 2000 + 5 * torch.randn(32, 8), True)
    assert torch.equal(found, expected)
    assert "drowns the differences" in reasons(report)


def test_samples_show_that_results_must_stay_positive():
    weight = mel_bank()[:, torch.randperm(201)]
    weight[0, -1] = -1e-4
    x = torch.tensor(spectra())
    x[:, -1] = 0
    expected, found, report = quantized(linear(weight), x, with_samples=True)
    assert torch.equal(found, expected)
    assert "negative results" in reasons(report)


def test_float_weights_that_are_loaded_follow_the_same_rule():
    x, weight = raw_features()
    quantize(layer := nn.Linear(8, 64, bias=False))
    layer.load_state_dict({"weight": torch.tensor(weight)})
    assert error(layer(torch.tensor(x)), torch.tensor(x @ weight.T)) < 0.02

    bank, x = linear(mel_bank()), torch.tensor(spectra())
    with torch.device("meta"):
        served = nn.Linear(201, 40, bias=False)
    quantize(served)
    served.load_state_dict(bank.state_dict(), assign=True)
    quantize(layer := nn.Linear(201, 40, bias=False))
    with pytest.warns(UserWarning, match="back in float: its weights have one sign"):
        layer.load_state_dict(bank.state_dict())
    assert torch.equal(served(x), bank(x))
    assert torch.equal(layer(x), bank(x))


def test_a_tied_head_that_stayed_in_float_loads_from_its_table():
    def build():
        model = nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 16), nn.Linear(16, 40, False))
        model[2].weight = model[0].weight
        return model

    model, tokens = build(), torch.arange(8)
    model[0].weight.abs_()
    assert "one sign" in reasons(quantize(model))
    with torch.device("meta"):
        served = build()
    quantize(served)
    served.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(served(tokens), model(tokens))
    assert served.state_dict().keys() == model.state_dict().keys()
