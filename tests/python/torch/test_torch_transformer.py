"""Whole transformer layers: on real tokens alone, in one call, and around a cache."""

import copy
import pickle
from collections import Counter

import pytest
import torch
import transformers
from torch import nn

from onepass.torch import fuse, quantize, unfuse
from onepass.torch._padding import Packing
from tiny_models import DECODER, TEXT, inputs_for, tiny
from torch_helpers import kernel_calls, randomized

IS_FOUR = transformers.__version__.startswith("4.")
"""Its eager layers always return their attention weights, and so run their own code."""
ENCODERS = ["Bert", "Roberta", "XLMRoberta", "DistilBert", "MPNet"]
MASK = torch.tensor(
    [[1] * 9, [1] * 4 + [0] * 5, [0] * 6 + [1] * 3, [1, 1, 0, 0, 1, 0, 1, 1, 0], [0] * 9]
)
REAL = MASK.bool()
TOKENS = torch.randint(3, 99, MASK.shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def build(name, sizes=TEXT, **options):
    kind = getattr(transformers, name if "For" in name else f"{name}Model")
    torch.manual_seed(0)
    return randomized(kind(kind.config_class(**sizes, **options)))


def close(found, expected, tolerance):
    assert (found - expected).norm() <= tolerance * expected.norm()


def converted(model, convert, **options):
    model = copy.deepcopy(model)
    convert(model, **options)
    return model


@pytest.mark.parametrize("implementation", [None] if IS_FOUR else ["eager", None])
@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_runs_on_its_real_tokens(name, implementation):
    stock = build(name, attn_implementation=implementation)
    expected = stock(TOKENS, MASK)[0]
    for model, kernel, tolerance in (
        (converted(stock, fuse, skip_padding=True), "attention", 1e-5),
        (converted(stock, quantize, skip_padding=True), "run_program", 0.03),
    ):
        model(TOKENS, MASK)
        with kernel_calls() as calls:
            found = model(TOKENS, MASK)[0]
        assert calls.count(kernel) == 2
        assert type(found) is torch.Tensor
        assert not found[~REAL].any()
        close(found[REAL], expected[REAL], tolerance)
        assert not model(TOKENS, MASK * 0)[0].any()


@pytest.mark.parametrize("name", ENCODERS)
def test_a_sentence_has_the_same_bits_alone_and_in_a_batch(name):
    model = converted(build(name), quantize, skip_padding=True)
    tokens = torch.randint(3, 99, (70, 20))
    lengths = torch.randint(2, 21, (70,))
    together = model(tokens, torch.arange(20) < lengths[:, None])[0]
    for row in (0, 33, 69):
        alone = model(tokens[row : row + 1, : lengths[row]])[0]
        assert torch.equal(alone[0], together[row, : lengths[row]])


def test_the_batch_is_packed_once(monkeypatch):
    stock, counts = build("Bert", TEXT | {"num_hidden_layers": 4}), Counter()
    model = converted(stock, quantize, skip_padding=True)
    for name in ("pack", "unpack"):
        real = getattr(Packing, name)
        monkeypatch.setattr(Packing, name, lambda *a, n=name, f=real: counts.update([n]) or f(*a))
    model(TOKENS[:2], MASK[:2])
    assert counts == {"pack": 1, "unpack": 1}


@pytest.mark.parametrize("name", ["Bert", "MPNet"])
def test_hidden_states_and_attention_weights(name):
    stock = build(name, attn_implementation="eager")
    model = converted(stock, quantize)
    expected = stock(TOKENS, MASK, output_hidden_states=True, output_attentions=True)
    states = model(TOKENS, MASK, output_hidden_states=True).hidden_states
    for found, right in zip(states, expected.hidden_states, strict=True):
        close(found[REAL], right[REAL], 0.03)
        assert found.numpy().shape == right.shape
    weights = model(TOKENS, MASK, output_attentions=True).attentions
    for found, right in zip(weights, expected.attentions, strict=True):
        close(found[:4], right[:4], 0.03)
    with kernel_calls() as calls:
        model(TOKENS, MASK)
    assert IS_FOUR or calls.count("run_program") == 2


def test_a_mask_that_is_not_padding_and_padding_that_is_kept():
    stock = build("Bert")
    mask = (torch.rand(5, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    mask = mask[:, 0] if IS_FOUR else mask
    close(converted(stock, quantize)(TOKENS, mask)[0], stock(TOKENS, mask)[0], 0.03)
    close(converted(stock, fuse, skip_padding=True)(TOKENS, mask)[0], stock(TOKENS, mask)[0], 1e-5)
    kept = converted(stock, quantize, skip_padding=False)
    close(kept(TOKENS, MASK)[0][:4], stock(TOKENS, MASK)[0][:4], 0.03)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.attention.self.register_forward_hook(lambda _, x, y: (y[0] * 9, None)),
        lambda layer: layer.intermediate.register_forward_pre_hook(lambda _, x: x[0] * 3),
        lambda layer: setattr(layer.attention.self, "scaling", 5.0),
        lambda layer: setattr(layer.intermediate, "intermediate_act_fn", nn.Tanh().eval()),
        lambda layer: setattr(layer.output.LayerNorm, "eps", 9.0),
        lambda layer: layer.output.LayerNorm.weight.mul_(3),
        lambda layer: setattr(layer, "chunk_size_feed_forward", 3),
    ],
)
def test_a_change_after_the_first_call_is_seen(change):
    stock = build("Bert")
    model = converted(stock, fuse, skip_padding=True)
    model(TOKENS, MASK)
    for each in (stock, model):
        change(each.encoder.layer[1])
    close(model(TOKENS, MASK)[0][REAL], stock(TOKENS, MASK)[0][REAL], 1e-5)


def test_float_layers_train_copy_and_unfuse():
    stock = build("Bert")
    model = converted(stock, fuse, skip_padding=True)
    found = model(TOKENS, MASK)[0]
    assert torch.equal(pickle.loads(pickle.dumps(model))(TOKENS, MASK)[0], found)
    with torch.enable_grad():
        for each in (stock, model):
            each(TOKENS, MASK)[0].square().sum().backward()
    close(*(each.encoder.layer[0].output.dense.weight.grad for each in (model, stock)), 1e-3)
    unfuse(model)
    assert torch.equal(model(TOKENS, MASK)[0], stock(TOKENS, MASK)[0])
    assert "changed nothing" in str(fuse(nn.Linear(2, 2), skip_padding=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_skipped_layers_and_no_no_grad(dtype):
    stock = build("Bert")
    expected = stock(TOKENS, MASK)[0][REAL]
    model = converted(stock.to(dtype), quantize, skip=["*.0.output.dense"], skip_padding=True)
    close(model(TOKENS, MASK)[0][REAL].float(), expected, 0.04)
    with torch.enable_grad():
        found = model(TOKENS, MASK)[0]
    close(found[REAL].float(), expected, 0.04)
    assert not found[~REAL].any()


@pytest.mark.parametrize(("family", "layers"), [("vit", 2), ("whisper", 4), ("dinov2", 2)])
def test_layers_without_a_mask(family, layers):
    stock = randomized(tiny(family))
    model, inputs = converted(stock, quantize), inputs_for(stock)
    model(**inputs)
    with kernel_calls() as calls:
        close(model(**inputs)[0], stock(**inputs)[0], 0.04)
    assert calls.count("run_program") + calls.count("run_programs") == layers


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["Llama", "Mistral", "Qwen2"])
def test_a_step_of_generate_is_native(name, implementation, cache):
    window = {"sliding_window": 4} if name == "Mistral" else {}
    stock = build(f"{name}ForCausalLM", DECODER, attn_implementation=implementation, **window)
    model = converted(stock, quantize)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    for rows in ([0], [0, 2]):
        mask = MASK[rows]
        with kernel_calls() as calls:
            found = model.generate(
                TOKENS[rows], attention_mask=mask, cache_implementation=cache, **options
            )
        if cache == "static":
            assert calls.count("run_program") == 16
        else:
            assert calls.count("run_programs") >= 3
        assert "quantized_mlp" not in calls
        whole = torch.cat([mask, torch.ones(len(rows), 4, dtype=mask.dtype)], 1)
        places = (whole.cumsum(1) - 1).clamp(min=0)
        expected = stock(found.sequences, whole, places).logits[:, 8:-1]
        close(torch.stack(found.logits, 1), expected, 0.04)
    close(model(TOKENS, use_cache=False).logits, stock(TOKENS).logits, 0.04)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_export(family):
    model = converted(tiny(family), quantize)
    options = {"use_cache": False} if family == "llama" else {}
    program = torch.export.export(model, (TOKENS,), options)
    close(program.module()(TOKENS, **options)[0], model(TOKENS, **options)[0], 0.02)
