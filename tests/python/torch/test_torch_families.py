"""Each architecture agrees with float, and takes the path that the manual gives for it."""

import copy
import logging
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import architectures
from onepass.torch import quantize, unfuse
from torch_helpers import kernel_calls, randomized

pytestmark = pytest.mark.usefixtures("no_grad")
MANUAL = (Path(__file__).parents[3] / "docs" / "families.md").read_text()
PATHS = {
    name: path
    for path, names in re.findall(r"^\| ((?:One|Its) [^|]+) \| (.+) \|$", MANUAL, re.MULTILINE)
    for name in re.findall("`(.+?)`", names)
}
# For two layers, or two on each side.
CALLS = {"One native call a layer": 2, "One native call a layer, with its cache": 2}
CALLS["One native call a layer, with its cache and its source"] = 6
CALLS["Two native calls a layer, around a float cache"] = 4


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def checked(model, call, layers):
    """Quantizes it. Returns the report, and how many programs each of some layers ran."""
    expected, report, counts = call(model), quantize(model), []
    own = copy.deepcopy(model)
    unfuse(own)
    call(model)

    def count(_layer, _args, result):
        (result[0] if isinstance(result, tuple) else result).sum()  # It may have been queued.
        counts.append(calls.count("run_program") + calls.count("run_programs"))

    with kernel_calls() as calls:
        for layer in layers:
            layer.register_forward_pre_hook(lambda *_: calls.clear())
            layer.register_forward_hook(count)
        found = call(model)
    # A wrong window or rotary embedding would be far from what int8 alone costs.
    assert error(found, expected) < min(1.5 * error(call(own), expected), 0.06)
    return report, counts


def layers_of(model):
    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList)]
    inner = {m for stack in stacks for member in stack for m in member.modules()}
    layers = [layer for stack in stacks if stack not in inner for layer in stack]
    return [m for m in layers if sum(p.dim() == 2 for p in m.parameters()) >= 4]


def test_the_table_is_read():
    assert len(PATHS) >= 60


@pytest.mark.parametrize("name", PATHS)
def test_an_architecture_takes_its_path(name, caplog):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this Transformers does not have it")
    model = architectures.build(name)
    inputs, layers = architectures.inputs_for(model), layers_of(model)
    with caplog.at_level(logging.INFO, "onepass.torch"):
        report, counts = checked(model, lambda model: model(**inputs)[0], layers)
    if architectures.IS_OLDER:
        return
    names = {name for name, module in model.named_modules() if module in layers}
    if PATHS[name] in CALLS:
        assert sum(counts) == CALLS[PATHS[name]]
        assert not [e for e in report.skipped if e.name in names and "own code" in e.detail]
    else:
        assert names <= {entry.name for entry in report.skipped}
        assert f"{type(layers[0]).__name__} runs as a program" not in caplog.messages


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True, "use_cache": False}),
        ("qwen3", {"use_cache": False}),
        ("gemma2", {"use_cache": False, "attn_implementation": "eager"}),
        ("modernbert", {"attn_implementation": "eager"}),
    ],
)
def test_rotary_embedders_skip_their_padding(name, options):
    model = architectures.build(name, **options)
    inputs = architectures.inputs_for(model, 90)
    is_real = inputs["attention_mask"].bool()
    expected, computed = model(**inputs)[0], copy.deepcopy(model)
    quantize(model, skip_padding=True)
    quantize(computed, skip_padding=False)
    found, whole = model(**inputs)[0], computed(**inputs)[0]
    assert not found[~is_real].any()
    assert torch.equal(found[is_real], whole[is_real])
    assert error(whole, expected) < 0.03


def test_timms_vit():
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 64, "depth": 2, "num_heads": 4}
    model = randomized(timm.models.VisionTransformer(**sizes, qk_norm=True, init_values=0.5))
    x = torch.randn(2, 3, 16, 16)
    assert checked(model, lambda model: model.forward_features(x), model.blocks)[1] == [1, 1]


@pytest.mark.parametrize(("batch_first", "norm_first"), [(True, False), (False, True)])
def test_pytorchs_own_encoder(batch_first, norm_first):
    layer = nn.TransformerEncoderLayer(64, 4, 96, batch_first=batch_first, norm_first=norm_first)
    model = randomized(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    x = torch.randn(3, 7, 64).transpose(0, 0 if batch_first else 1)
    padding = torch.arange(7) >= torch.tensor([[7], [2], [5]])
    later = torch.ones(7, 7, dtype=torch.bool).triu(1)
    for masks in ({}, {"src_key_padding_mask": padding}, {"mask": later}):
        each = copy.deepcopy(model)
        assert checked(each, lambda model, masks=masks: model(x, **masks), each.layers)[1] == [1, 1]


def test_an_adapter_that_is_added_later_is_used():
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.down, self.up = base, nn.Linear(64, 4), nn.Linear(4, 32)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x)) * 3

    stock = architectures.build("llama")
    model, inputs = copy.deepcopy(stock), architectures.inputs_for(stock)
    quantize(model)
    before = model(**inputs)[0]
    for each in (stock, model):
        torch.manual_seed(0)
        each.layers[1].self_attn.v_proj = Adapted(each.layers[1].self_attn.v_proj)
    assert error(model(**inputs)[0], stock(**inputs)[0]) < 0.03 < error(before, stock(**inputs)[0])
