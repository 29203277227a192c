"""onepass.torch.fuse, on the real classes of Transformers and diffusers and on look-alikes."""

import collections
import copy
import gc
import io
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from diffusers.models.activations import GEGLU
from diffusers.models.resnet import ResnetBlock2D
from torch import nn
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from onepass.torch import fuse, unfuse
from onepass.torch._ops import packing
from torch_helpers import kernel_calls, randomized

pytestmark = pytest.mark.usefixtures("no_grad")

SMALL = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0,
}  # fmt: skip
IDS = torch.arange(14).reshape(2, 7)


def language_model(family, **options):
    config = transformers.AutoConfig.for_model(family, **SMALL | options)
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


def fused_copy(stock):
    ours = copy.deepcopy(stock)
    return ours, fuse(ours)


def run_both(stock, *inputs, **options):
    ours, report = fused_copy(stock)
    with kernel_calls() as calls:
        result = ours(*inputs, **options)
    assert not report.skipped
    assert_close(result, stock(*inputs, **options), rtol=1e-4, atol=1e-4)
    return collections.Counter(calls)


@pytest.mark.parametrize("family", ["llama", "gemma", "phi3", "mistral"])
def test_decoders(family):
    calls = run_both(language_model(family), IDS, use_cache=False)
    assert calls == {"rms_norm": 5, "gated_activation": 2}


def test_t5():
    config = transformers.T5Config(
        vocab_size=50, d_model=32, d_ff=48, d_kv=8, num_layers=2, feed_forward_proj="gated-gelu"
    )
    calls = run_both(randomized(transformers.T5EncoderModel(config)), IDS)
    assert calls == {"rms_norm": 5, "gated_activation": 2}


def test_bert():
    calls = run_both(randomized(transformers.BertModel(transformers.BertConfig(**SMALL))), IDS)
    assert calls == {"layer_norm": 1, "add_layer_norm": 4}


def test_wav2vec2():
    config = transformers.Wav2Vec2Config(
        **SMALL, conv_dim=[16] * 7, num_conv_pos_embedding_groups=2
    )
    calls = run_both(randomized(transformers.Wav2Vec2Model(config)), torch.randn(2, 2000))
    assert calls == {"group_norm": 1, "layer_norm": 6}


def test_geglu():
    assert run_both(randomized(GEGLU(8, 12)), torch.randn(2, 3, 8)) == {"gated_activation": 1}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "options",
    [
        {"temb_channels": None},
        {"temb_channels": 6, "out_channels": 16, "output_scale_factor": 2.0},
        {"temb_channels": 6, "time_embedding_norm": "scale_shift", "non_linearity": "gelu"},
    ],
)
def test_resnet_blocks(options, layout):
    block = randomized(ResnetBlock2D(in_channels=8, groups=4, **options))
    x = torch.randn(2, 8, 5, 6).contiguous(memory_format=layout)
    for batch in (2, 1):
        time = torch.randn(batch, 6) if options["temb_channels"] else None
        assert run_both(block, x, temb=time) == {"group_norm": 2}


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(8)), 1e-5, formula

    def forward(self, x):
        return self.formula(x, x.square().mean(-1, keepdim=True), self.weight, self.eps)


class ClampedMLP(nn.Module):
    def __init__(self, activation, limit):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(8, 8) for _ in range(3))
        self.act_fn, self.limit = activation, limit

    def forward(self, x):
        return self.down_proj(
            self.act_fn(self.gate_proj(x).clamp(max=self.limit)) * self.up_proj(x)
        )


class OwnLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x)


class OwnRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x)


class Renamed(nn.LayerNorm):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Norm(lambda x, m, w, e: x / (m.sqrt() + e) * w), "results differ"),
        (lambda: Norm(lambda x, m, w, e: x / (m + e).sqrt() * w * w), "results differ"),
        (
            lambda: Norm(lambda x, m, w, e: x / (m + e).sqrt() * w[:, None, None]),
            "probe failed|differ",
        ),
        (lambda: Norm(lambda x, m, w, e: (x / (m + e).sqrt() * w,)), "form or type"),
        (lambda: Norm(lambda x, m, w, e: x.float() / (m + e).sqrt() * w), "form or type"),
        (lambda: ClampedMLP(nn.SiLU(), 7.0), "results differ"),
        (lambda: ClampedMLP(nn.Mish(), 1e30), "no kernel has its activation, Mish"),
        (lambda: OwnLayerNorm(8), "its own forward"),
        (lambda: OwnRMSNorm(8), "its own forward"),
        (lambda: nn.InstanceNorm1d(8, track_running_stats=True), "running statistics"),
        (
            lambda: nn.utils.parametrizations.weight_norm(nn.GRU(2, 2), "weight_hh_l0"),
            "parametrized",
        ),
        (
            lambda: torch.jit._trace.trace(nn.Sequential(nn.LayerNorm(8)), torch.ones(8)),
            "TorchScript",
        ),
    ],
)
def test_what_is_skipped_and_why(make, reason):
    module = make()
    kind = type(module)
    report = fuse(nn.Sequential(module))
    assert (report.fused, type(module)) == ([], kind)
    assert [entry.name for entry in report.skipped] == ["0"]
    assert any(part in str(report) for part in reason.split("|"))


def test_a_name_proves_nothing():
    x = torch.randn(8, 3).T
    for module in (
        Norm(lambda x, m, w, e: x * (m + e).rsqrt() * (1 + w)),
        Norm(lambda x, m, w, e: (x * (m + e).rsqrt() * w).contiguous()),
        Renamed(8),
    ):
        assert sum(run_both(randomized(module), x).values()) == 1
        assert fused_copy(module)[0](x).stride() == module(x).stride()


def test_fuse_changes_nothing_else_and_unfuse_undoes_it():
    model = language_model("llama", tie_word_embeddings=True)
    other = copy.deepcopy(model)
    expected, state = model(IDS).logits, torch.get_rng_state()
    before = [(module, type(module), dict(vars(module))) for module in model.modules()]
    assert len(fuse(model).fused) == len(fuse(model).fused) == 7
    assert torch.equal(torch.get_rng_state(), state)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert type(other.model.norm) is LlamaRMSNorm
    unfuse(model)
    assert [(module, type(module), vars(module)) for module in model.modules()] == before
    assert torch.equal(model(IDS).logits, expected)


def test_hooks_fire_also_on_children_that_the_kernel_replaces():
    mlp = randomized(LlamaMLP(transformers.LlamaConfig(**SMALL)))
    x, seen = torch.randn(3, 32), []
    mlp.register_forward_hook(lambda *_: seen.append("block"))
    mlp.gate_proj.register_forward_hook(lambda *call: seen.append(call[2]))
    fuse(mlp)
    assert not seen
    with kernel_calls() as calls:
        mlp(x)
    assert (calls, seen[1]) == (["gated_activation"], "block")
    assert torch.equal(seen[0], x @ mlp.gate_proj.weight.T)
    hook = mlp.act_fn.register_forward_hook(lambda *call: 0 * call[2])
    assert not mlp(x).any()
    hook.remove()
    mlp.act_fn = nn.Tanh().eval()
    assert_close(mlp(x), LlamaMLP.forward(mlp, x))


def test_autocast_and_training():
    stock = language_model("llama")
    ours, _ = fused_copy(stock)
    with torch.autocast("cpu", torch.bfloat16), kernel_calls() as calls:
        assert_close(ours(IDS).logits, stock(IDS).logits, rtol=0, atol=0.05)
    assert len(calls) == 7
    with torch.enable_grad():
        for model in (stock, ours):
            model(IDS, labels=IDS).loss.backward()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in stock.parameters()])


def test_models_on_other_devices_and_types_are_fused_for_later():
    with torch.device("meta"):
        assert len(fuse(language_model("llama").double()).fused) == 7


def test_copies_and_pickles_stay_fused():
    model = nn.ModuleList([language_model("gemma"), nn.LSTM(4, 4), Renamed(4)])
    model[2].kind = "its own"
    fuse(model, quantize="int8")
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert [type(m) for m in twin.modules()] == [type(m) for m in model.modules()]
        assert torch.equal(twin[0](IDS).logits, model[0](IDS).logits)
        assert twin[1].quantize == "int8"


def test_a_pickle_of_format_1_opens():
    stored = (Path(__file__).parents[1] / "data" / "modules_v1.pickle").read_bytes()
    modules = pickle.loads(stored)
    x = torch.randn(3, 2, 4)
    for module in modules:
        with kernel_calls() as calls:
            result = module(x)
        assert calls
        unfuse(module)
        assert_close(result, module(x), rtol=0, atol=0.02)
    with pytest.raises(ValueError, match=r"saved by a newer onepass \(format 1, 'layer_morn'\)"):
        pickle.loads(stored.replace(b"layer_norm", b"layer_morn"))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"fuse: model must be a torch\.nn\.Module, got dict"):
        fuse({})
    with pytest.raises(ValueError, match="fuse: quantize must be None or 'int8', got 8"):
        fuse(nn.LSTM(2, 2), quantize=8)


def test_rms_norm_takes_its_argument_by_name():
    norm, x = torch.nn.RMSNorm(8), torch.randn(2, 8)
    with torch.no_grad():
        expected = norm(x=x)
        fuse(norm)
        torch.testing.assert_close(norm(x=x), expected)
        torch.testing.assert_close(norm(input=x), expected)


def test_unfuse_keeps_what_is_not_ours_and_frees_packed_weights():
    model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.LSTM(8, 8))
    model[0].quantize = "theirs"
    gc.collect()
    before = len(packing._cache)
    for quantize in (None, "int8"):
        fuse(model, quantize)
        with torch.no_grad():
            model(torch.randn(3, 2, 8))
        gc.collect()
        assert len(packing._cache) == before + 1
    unfuse(model)
    assert len(packing._cache) == before
    assert model[0].quantize == "theirs"
    assert not hasattr(model[1], "quantize")
