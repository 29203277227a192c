"""Mixtures of experts, in int8 and int4."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import onepass.torch
from architectures import IS_OLDER
from onepass.torch import quantize
from tiny_models import DECODER
from torch_helpers import kernel_calls

moe = pytest.importorskip("transformers.integrations.moe")
pytestmark = pytest.mark.usefixtures("no_grad")
FAMILIES = {
    "mixtral": {"num_local_experts": 6},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 40},
    "olmoe": {"num_experts": 6},
    "granitemoe": {"num_local_experts": 6},
}
TOKENS = torch.arange(3, 43).view(2, 20)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def build(family="mixtral", **options):
    sizes = DECODER | FAMILIES[family] | {"num_experts_per_tok": 2} | options
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def experts_of(model):
    found = [module for module in model.modules() if hasattr(module, "gate_up_proj")]
    if not found:
        pytest.skip("this Transformers has a module for each expert")
    return found[0]


def quantized(stock, **options):
    model = copy.deepcopy(stock)
    return model, quantize(model, **options)


def routed(tokens=30):
    weights, indices = torch.rand(tokens, 6).topk(2)
    return torch.randn(tokens, 48), indices, weights


def in_float64(experts, x, indices, weights):
    gate, up = torch.einsum(
        "ti,tkoi->tko", x.double(), experts.gate_up_proj[indices].double()
    ).chunk(2, -1)
    hidden = experts.act_fn(gate) * up * weights[..., None]
    return torch.einsum("tki,tkoi->to", hidden, experts.down_proj[indices].double())


@pytest.mark.parametrize(("weights", "bound"), [("int8", 0.03), ("int4", 0.2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, weights, bound):
    stock, given = build(family), routed()
    model, report = quantized(stock, weights=weights)
    experts = experts_of(model)
    if not hasattr(experts_of(stock), "_apply_gate"):
        pytest.skip("its experts do not have Transformers' interface yet")
    assert report.int8_share > 0.95
    assert (report.int4_weights > 0.6 * report.weights) == (weights == "int4")
    assert all("Router" in entry.kind for entry in report.left_in_float)
    with kernel_calls() as calls:
        found = experts(*given)
    assert calls == ["experts"]
    assert error(found, in_float64(experts_of(stock), *given)) < bound
    assert error(found, in_float64(experts, *given)) < 0.02
    assert torch.equal(experts(*(each[7:8] for each in given)), found[7:8])
    assert error(model(TOKENS).logits, stock(TOKENS).logits) < bound
    options = {"output_logits": True, "return_dict_in_generate": True}
    steps = model.generate(TOKENS[:1], min_new_tokens=3, max_new_tokens=3, **options)
    whole = model(steps.sequences[:, :-1]).logits[:, -3:]
    assert error(torch.stack(steps.logits, 1), whole) < 0.02
    assert IS_OLDER or type([*steps.values()][-1].layers[0]).__name__ == "Int8Layer"


def test_a_token_reads_only_the_experts_that_it_chose():
    experts, (x, indices, weights) = experts_of(quantized(build())[0]), routed(1)
    expected = experts(x, indices, weights)
    state = copy.deepcopy(experts.state_dict())
    others = torch.ones(6, dtype=torch.bool).index_fill(0, indices[0], False)
    # Their results are then infinite, and would be NaN with a weight of 0.
    state["gate_up_proj_scale"][others] = state["down_proj_scale"][others] = 1e35
    experts.load_state_dict(state)
    assert torch.equal(experts(x, indices, weights), expected)
    assert not experts(x, others.nonzero().T[:, :2], 0 * weights).isfinite().all()
    assert not experts(x, torch.full_like(indices, 6), weights).any()
    with pytest.raises(ValueError, match="there are 6 experts, got the index 7"):
        experts(x, torch.full_like(indices, 7), weights)


def test_changes_take_effect(monkeypatch):
    experts, given = experts_of(quantized(build())[0]), routed()
    experts.act_fn = nn.Tanh()
    assert error(experts(*given), in_float64(experts, *given)) < 1e-5
    experts = experts_of(quantized(build())[0])
    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "own", lambda _, x, *a: -x)
    experts.config._experts_implementation = "own"
    assert torch.equal(experts(*given), -given[0])
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        experts.down_proj[0].zero_()


def test_other_forms_of_experts_and_routers_stay_in_float():
    model = build(hidden_act="mish")
    assert any("no kernel has its activation" in e.detail for e in quantize(model).left_in_float)
    model = build()
    experts_of(model)._apply_gate = lambda y: y[..., ::2] * y[..., 1::2]
    model.model.layers[0].mlp.scores = nn.Linear(48, 6)
    reasons = {entry.name: entry.detail for entry in quantize(model).left_in_float}
    assert "not plain gated MLPs" in reasons["model.layers.0.mlp.experts"]
    assert reasons["model.layers.0.mlp.scores"] == "it chooses the experts"


def test_half_precision_gradients_and_the_compiler():
    model, _ = quantized(stock := build().bfloat16())
    experts, (x, *routing) = experts_of(model), routed()
    found = experts(x := x.bfloat16(), *routing)
    assert found.dtype == torch.bfloat16
    assert error(found, in_float64(experts_of(stock), x, *routing)) < 0.03
    assert torch.equal(torch.compile(experts, backend="aot_eager")(x, *routing), found)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no gradient"):
        experts(x.requires_grad_(), *routing).sum().backward()


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_every_way_of_saving_and_reading_gives_the_same_bits(family, weights, tmp_path):
    model, report = quantized(stock := build(family), weights=weights)
    stock.save_pretrained(tmp_path / "float")
    model.save_pretrained(tmp_path / "saved")
    load, config = transformers.AutoModelForCausalLM.from_pretrained, onepass.torch.OnepassConfig
    read = load(tmp_path / "float", quantization_config=config(weights))
    assert read.onepass_report.bytes_after == report.bytes_after
    for again in (read, load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))):
        assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)
