"""Convolutions in int8."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

from architectures import IS_OLDER
from onepass.torch import OnepassConfig, quantize
from torch_helpers import kernel_calls

pytestmark = pytest.mark.usefixtures("no_grad")
DATA = Path(__file__).parents[1] / "data"
CASES = {
    "strided": (lambda: nn.Conv1d(128, 160, 3, 2, 1), (2, 128, 57)),
    "same": (lambda: nn.Conv1d(64, 200, 4, padding="same", dilation=3, bias=False), (1, 64, 30)),
    "unbatched": (lambda: nn.Conv1d(200, 200, 1, padding="valid"), (200, 9)),
    "patches": (lambda: nn.Conv2d(16, 200, (4, 5), (4, 5), (1, 0)), (2, 16, 15, 20)),
    "1x1": (lambda: nn.Conv2d(200, 200, 1, 2), (2, 200, 5, 7)),
}


def error(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return float((found - expected).double().norm() / expected.double().norm())


def quantized(stock, **options):
    model = copy.deepcopy(stock)
    return model, quantize(model, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_agrees_with_float_in_each_layout(name, dtype):
    make, shape = CASES[name]
    stock, x = make().to(dtype), torch.randn(shape, dtype=dtype)
    conv, report = quantized(stock, calibration=[x] if dtype == torch.float32 else None)
    assert report.int8_share > 0.99
    with kernel_calls() as calls:
        y = conv(x)
    assert calls == ["quantized_convolution"]
    assert y.is_contiguous()
    assert error(y.double(), copy.deepcopy(stock).double()(x.double())) < 0.02
    last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    assert torch.equal(conv(last), y)
    assert conv(last).stride() == stock(last).stride()
    assert error(conv.weight.clone(), stock.weight) < 0.02


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Conv1d(256, 256, 3, groups=2), "groups"),
        (lambda: nn.Conv1d(1, 258, 256, 128), "raw sound"),
        (lambda: nn.Conv2d(3, 768, 16, 16), "or pixels"),
        (lambda: nn.Conv1d(64, 64, 3), "too narrow"),
        (lambda: nn.Conv1d(128, 256, 3, padding=1, padding_mode="reflect"), "padding_mode"),
        (lambda: nn.Conv2d(128, 256, 3), "only patch embeddings"),
        (lambda: nn.ConvTranspose1d(256, 256, 3), "transposed"),
        (lambda: type("Own", (nn.Conv1d,), {"_conv_forward": max})(128, 256, 3), "subclass"),
    ],
)
def test_the_others_stay_in_float_with_a_reason(make, reason):
    _, report = quantized(make())
    assert not report.quantized
    assert reason in report.left_in_float[0].detail


def test_sample_inputs_that_int8_would_ruin_keep_it_in_float():
    stock = nn.Conv1d(128, 160, 3)
    stock.weight -= stock.weight.mean((1, 2), keepdim=True)
    _, report = quantized(stock, calibration=[1000 + torch.randn(1, 128, 50)])
    assert "sample inputs" in report.left_in_float[0].detail


class Activated(nn.Module):
    def __init__(self, is_residual=False):
        super().__init__()
        self.act, self.filter, self.is_residual = (
            nn.SiLU(),
            nn.Conv1d(160, 160, 3, 1, 1),
            is_residual,
        )

    def forward(self, x):
        y = self.act(self.filter(x))
        return (
            y + x if self.is_residual and self.filter.in_channels == self.filter.out_channels else y
        )


@pytest.mark.parametrize("is_residual", [False, True])
def test_the_activation_is_fused_where_that_is_all_that_the_module_does(is_residual):
    stock, x = Activated(is_residual), torch.randn(2, 160, 20)
    model, report = quantized(stock)
    assert ("with its activation" in str(report)) != is_residual
    assert error(model(x), stock(x)) < 0.02
    seen = []
    model.filter.register_forward_hook(lambda _, __, y: seen.append(y))
    assert error(model(x), stock(x)) < 0.02
    assert error(seen[0], stock.filter(x)) < 0.02


def test_changes_tools_and_errors():
    stock, x = Activated(), torch.randn(2, 160, 20)
    model, _ = quantized(stock)
    y = model(x)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), y)
    assert error(torch.compile(model, backend="aot_eager", fullgraph=True)(x), y) < 1e-5
    assert error(torch.vmap(model)(x[None])[0], y) < 1e-5
    assert error(torch.export.export(model, (x,)).module()(x), y) < 0.02
    other, _ = quantized(Activated())
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), y)
    with pytest.raises(RuntimeError, match="size mismatch"):
        Activated().load_state_dict(model.state_dict(), strict=False)
    with pytest.raises(ValueError, match="x must"):
        model(x[:, :100])
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no gradient"):
        model(x.clone().requires_grad_()).sum().backward()
    for each in (model, stock):
        each.filter.stride, each.filter.padding_mode = (2,), "zeros"
    assert error(model(x), stock(x)) < 0.02
    for each in (model, stock):
        each.filter.padding_mode = "reflect"
    assert error(model(x), stock(x)) < 0.02


@pytest.mark.skipif(IS_OLDER, reason="it needs today's loader")
def test_a_speech_model_is_saved_and_loaded(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"conv_dim": (128, 160), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    sizes |= {"intermediate_size": 64, "num_conv_pos_embedding_groups": 2}
    stock = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).eval()
    stock.save_pretrained(tmp_path / "float")
    model, report = quantized(stock)
    x = torch.randn(1, 1200)
    assert "an int8 convolution with its activation" in str(report)
    assert error(model(x)[0], stock(x)[0]) < 0.03
    model.save_pretrained(tmp_path / "int8")
    load = transformers.AutoModel.from_pretrained
    read = load(tmp_path / "float", quantization_config=OnepassConfig())
    for loaded in (load(tmp_path / "int8"), read):
        assert torch.equal(loaded(x)[0], model(x)[0])


def test_a_state_that_has_it_in_float_beside_int8_layers_loads_whole():
    stock = nn.ModuleList([nn.Conv1d(128, 160, 3), nn.Linear(64, 64)])
    model, _ = quantized(stock)
    model.load_state_dict(quantized(stock, skip=["0"])[0].state_dict())
    assert torch.equal(model[0].weight, stock[0].weight)


def test_the_state_of_version_1_loads():
    state = safetensors.torch.load_file(DATA / "int8_convolution_v1.safetensors")
    x, y = state.pop("x"), state.pop("y")
    conv, _ = quantized(nn.Conv1d(96, 200, 2, 2, 1))
    conv.load_state_dict(state)
    assert error(conv(x), y) < 0.02
