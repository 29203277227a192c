"""onepass.torch.quantize on whole models, and what it refuses."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_sequence

from architectures import IS_OLDER
from onepass.torch import fuse, quantize, unfuse
from tiny_models import FAMILIES, inputs_for, tiny
from torch_helpers import kernel_calls, randomized


def error(found, exact):
    return float((found.detach().float() - exact.detach()).norm() / exact.detach().float().norm())


# Programs, and single layers such as heads. A decoder's layers are one call if it has no padding.
CALLS = {
    "bert": (3, 0),
    "distilbert": (2, 0),
    "mpnet": (2, 1),
    "vit": (2, 1),
    "dinov2": (2, 0),
    **dict.fromkeys(("llama", "qwen3", "gemma2", "phi3", "gpt2"), (2, 1)),
    **dict.fromkeys(("t5", "flan-t5"), (6, 1)),
    **dict.fromkeys(("bart", "whisper"), (4, 1)),
}


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_runs_its_blocks_in_few_calls(family):
    model = randomized(tiny(family))
    for name, weight in model.named_parameters():
        if name.endswith("Attention.q.weight"):  # T5 has the scale of its scores in this weight.
            weight /= model.config.d_kv**0.5
    inputs = inputs_for(model)
    exact = copy.deepcopy(model).double()(
        **{name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    )[0]
    report = quantize(model)
    model(**inputs)  # It also measures each layer's keys.
    with kernel_calls() as calls:
        found = model(**inputs)[0]
    assert error(found, exact) < 0.04
    left = [entry for entry in report.left_in_float if entry.kind not in ("Conv1d", "Conv2d")]
    assert {entry.detail for entry in left} <= {"it is small"}
    counts = Counter(calls)
    assert (
        IS_OLDER
        or (counts["run_program"] + counts["run_programs"], counts["quantized_linear"])
        == CALLS[family]
    )
    assert not counts["dequantized_weight"]
    # The stock code around single int8 layers differs only where a value rounds the other way.
    unfuse(model)
    assert error(model(**inputs)[0], found) < 0.02


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["bert", "llama", "flan-t5", "whisper"])
def test_half_precision(family, dtype):
    model = tiny(family).to(dtype)
    with torch.inference_mode():
        exact = model(**inputs_for(model))[0]
        quantize(model)
        found = model(**inputs_for(model))[0]
    assert found.dtype == dtype == model.dtype
    assert error(found, exact) < 0.04


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "whisper"])
def test_generate_agrees_with_one_pass_over_its_tokens(family):
    model = tiny(family)
    quantize(model)
    first = {model.main_input_name: inputs_for(model)[model.main_input_name][:1]}
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    output = model.generate(**first, min_new_tokens=4, max_new_tokens=4, **options)
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    logits = model(**first | {name: output.sequences[:, :-1]}).logits[:, -4:]
    assert error(torch.stack(output.logits, 1), logits) < 0.02


def test_hidden_states_and_attentions_are_still_given():
    model = tiny("bert")
    model.set_attn_implementation("eager")
    inputs = inputs_for(model) | {"output_hidden_states": True, "output_attentions": True}
    ours = copy.deepcopy(model)
    quantize(ours)
    ours(**inputs_for(model))
    found, exact = ours(**inputs), model(**inputs)
    for name in ("hidden_states", "attentions"):
        assert all(error(a, b) < 0.02 for a, b in zip(found[name], exact[name], strict=True))


@pytest.mark.usefixtures("no_grad")
def test_a_sentence_does_not_depend_on_its_batch():
    model = tiny("bert")
    quantize(model)
    tokens = inputs_for(model)["input_ids"]
    assert torch.equal(model(tokens)[0][:1], model(tokens[:1])[0])


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_without_no_grad_it_runs_and_only_backward_is_refused(family):
    model = tiny(family)
    quantize(model)
    inputs = inputs_for(model)
    with kernel_calls() as calls:
        loss = model(**inputs, labels=inputs["input_ids"]).loss
    assert "run_program" in calls
    with pytest.raises(RuntimeError, match="an int8 layer has no gradient"):
        loss.backward()
    loss = model.requires_grad_()(**inputs, labels=inputs["input_ids"]).loss
    with pytest.raises(RuntimeError, match="an int8 layer has no gradient"):
        loss.backward()


def test_a_float_head_trains_on_int8_features():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    quantize(model, skip=["2"])
    model(torch.randn(3, 8)).sum().backward()
    assert torch.equal(model[2].bias.grad, torch.full((2,), 3.0))


@pytest.mark.parametrize(("family", "backend"), [("llama", "inductor"), ("t5", "aot_eager")])
def test_compile(family, backend):
    model = tiny(family)
    quantize(model)
    inputs = inputs_for(model) | {"use_cache": False}
    layer = model if family == "t5" else model.model.layers[0].mlp
    arguments = inputs if family == "t5" else {"x": torch.randn(3, 48, requires_grad=True)}
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    with kernel_calls() as calls:
        found = compiled(**arguments)[0]
    assert "quantized_linear" in calls
    assert "dequantized_weight" not in calls
    assert error(found, layer(**arguments)[0]) < 0.02
    with pytest.raises(RuntimeError, match="no gradient"):
        found.sum().backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_parent_that_reads_the_weight_gets_the_int8_product(mode):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    stock = randomized(nn.TransformerEncoder(layer, 2))
    model, x = copy.deepcopy(stock), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    report = quantize(model)
    assert not report.left_in_float
    for each in model.layers:  # A hook makes a layer run its own code.
        each.self_attn.register_forward_hook(lambda *_: None)
    with mode(), kernel_calls() as calls:
        found = model(x, src_key_padding_mask=padding)
    assert calls.count("quantized_linear") + 2 * calls.count("quantized_mlp") == 8
    assert "dequantized_weight" not in calls
    assert error(found[~padding], stock(x, src_key_padding_mask=padding)[~padding]) < 0.02


def test_the_weight_can_be_read_in_any_way_and_replaced():
    stock, x = nn.Linear(20, 7), torch.randn(3, 20)
    layer = copy.deepcopy(stock)
    quantize(layer)
    for read in (
        lambda m: x @ m.weight.T,
        lambda m: nn.functional.linear(x, m.weight, 2 * m.bias),
        lambda m: x[:, :7] @ m.weight,
        lambda m: m.weight[2:4],
        lambda m: torch.tensor(m.weight.detach().numpy()),
    ):
        assert error(read(layer), read(stock)) < 0.02
    for part in (layer.weight, layer.weight.data[5], layer.bias[:4][1:], layer.weight.chunk(2)[1]):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            nn.init.zeros_(part)
    with pytest.warns(UserWarning, match="back in float"):
        layer.weight = stock.weight
    assert torch.equal(layer(x), stock(x))
    assert torch.equal(copy.deepcopy(layer).state_dict()["weight"], stock.weight)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_skipped_table_stays_in_float_beside_its_head(family):
    model = tiny(family)
    table = model.get_input_embeddings().weight
    before, skip = table.clone(), ["*.embed_tokens" if family == "llama" else "*.word_embeddings"]
    quantize(model, skip=skip)
    assert model.get_input_embeddings().weight is table
    assert torch.equal(table, before)
    assert model.get_output_embeddings().state_dict()["weight"].dtype == torch.int8
    with pytest.warns(UserWarning, match="back in float"):
        model.tie_weights()
    assert model.get_output_embeddings().weight is table
    assert len(quantize(model, skip=skip).quantized) == 1


def test_a_model_that_holds_itself():
    model = nn.Sequential(nn.Linear(4, 4), nn.Identity())
    model[1].parent = model
    assert len(quantize(model).quantized) == 1
    assert model(torch.ones(4)).shape == (4,)


@pytest.mark.usefixtures("no_grad")
def test_an_encoder_whose_first_layer_stays_in_float():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    exact = model(x, src_key_padding_mask=padding)[~padding]
    quantize(model, skip=["layers.0"])
    assert error(model(x, src_key_padding_mask=padding)[~padding], exact) < 0.02


def test_a_subclass_keeps_its_other_arguments():
    layer, x = Spelled(4, 4), torch.randn(3, 4)
    exact = layer(x, gain=3)
    quantize(layer)
    assert max(error(layer(x, gain=3), exact), error(layer(x, 3), exact)) < 0.02


def test_recurrent_layers_take_packed_sequences_without_no_grad():
    stock = nn.LSTM(8, 16, 2, bidirectional=True)
    model, sequences = copy.deepcopy(stock), pack_sequence([torch.randn(5, 8), torch.randn(2, 8)])
    fuse(model)
    quantize(model)
    with kernel_calls() as calls:
        y, (_, c) = model(sequences)
    assert calls == ["lstm", "lstm"]
    exact, (_, exact_c) = stock(sequences)
    assert max(error(y.data, exact.data), error(c, exact_c)) < 0.02


def loud_rows():
    return torch.randn(64, 128) * torch.tensor([200.0, 50.0] + [1.0] * 126)


@pytest.mark.usefixtures("no_grad")
def test_rotation_tames_loud_channels_and_calibration_goes_further():
    stock, x = nn.Linear(128, 32), loud_rows()
    stock.weight[:, :2] /= 30  # Smaller ones would tell of the loud channels without samples.
    plain, calibrated = copy.deepcopy(stock), copy.deepcopy(stock)
    quantize(plain)
    quantize(calibrated, calibration=iter([(loud_rows(),), {"input": loud_rows()}]))
    assert error(calibrated(x), stock(x)) < error(plain(x), stock(x)) / 4


@pytest.mark.usefixtures("no_grad")
def test_calibrated_layers_that_read_one_tensor_stay_joined():
    model = tiny("flan-t5").train()
    inputs = inputs_for(model)
    quantize(model, calibration=[inputs])
    assert model.training
    model.eval()(**inputs)
    with kernel_calls() as calls:
        model(**inputs)
    assert calls.count("run_program") == (10 if IS_OLDER else 6)  # Its cache is then in float.


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-6, 6)


class Spelled(nn.Linear):
    def forward(self, x, gain=1):
        return x @ self.weight.T * gain + self.bias


class Widening(nn.Linear):
    def forward(self, x):
        return super().forward(x).float()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.ones(2, 4, 4))


def test_the_report_names_each_layer_left_in_float():
    model = nn.ModuleDict(
        {
            "plain": nn.Linear(100, 100, bias=False),
            "spelled": Spelled(4, 4),
            "clamped": Clamped(4, 4),
            "wider": nn.Linear(4, 4).double(),
            "pruned": prune.identity(nn.Linear(4, 4), "weight"),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "lazy": nn.LazyLinear(4),
            "wide": nn.Linear(2**17 + 1, 1, device="meta"),
            "head": nn.Sequential(nn.Linear(4, 4)),
            "rnn": nn.RNN(4, 4),
            "widening": Widening(4, 4),
            "experts": Experts(),
        }
    )
    report = quantize(model, skip="head")
    assert [entry.name for entry in report.quantized] == ["plain", "spelled"]
    reasons = {entry.name: entry.detail for entry in report.left_in_float}
    for name, words in {
        "clamped": "not a plain product",
        "wider": "float64",
        "pruned": "pruning",
        "normed": "parametrized",
        "lazy": "not initialized",
        "wide": "131,072 inputs",
        "head.0": "skip has 'head'",
        "rnn": "plain RNN",
        "widening": "changes the type",
        "experts": "its up is a parameter",
    }.items():
        assert words in reasons.pop(name)
    assert not reasons


def test_the_report_gives_the_share_and_the_sizes():
    model = nn.Sequential(nn.Embedding(100, 100), nn.Linear(100, 300, bias=False))
    report = quantize(model, skip=["0"])
    assert (report.int8_share, report.bytes_before, report.bytes_after) == (0.75, 160_000, 71_600)
    report = quantize(model)
    assert (report.int8_share, report.bytes_before, report.bytes_after) == (1, 71_600, 42_400)
    assert report.bytes_after == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert "in int8 already" in str(quantize(model))
    assert "Nothing was quantized" in str(quantize(nn.Conv1d(2, 2, 1)))


ROW = torch.ones(1, 4)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"poison": float("nan")}, ValueError, "2.weight holds a value that is not finite"),
        ({"poison": float("-inf")}, ValueError, "2.weight holds a value that is not finite"),
        ({"skip": ["0", "head*"]}, ValueError, r"'head\*' matches no module"),
        ({"skip": [nn.Linear]}, TypeError, "skip must hold strings"),
        ({"calibration": []}, ValueError, "calibration is empty"),
        ({"calibration": {"input": ROW}}, TypeError, "an iterable of inputs"),
        ({"calibration": ["some text"]}, TypeError, "input 0 must be a dict"),
        ({"calibration": [(ROW,), (torch.ones(5),)]}, ValueError, "input 1 fails with Runtime"),
        ({"calibration": [(ROW / 0,)]}, ValueError, "not finite to 0"),
        ({"calibration": [(ROW[:0],)]}, ValueError, "no rows"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, kind, words):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    options = dict(options)
    model[2].weight.data[1, 1] = options.pop("poison", 0)

    def snapshot():
        hooks = [len(m._forward_pre_hooks) for m in model.modules()]
        return (
            [(type(m), m.training) for m in model.modules()],
            [*map(id, model.parameters())],
            hooks,
        )

    before = snapshot()
    with pytest.raises(kind, match=words):
        quantize(model, **options)
    assert snapshot() == before


def test_quantizing_draws_no_random_numbers():
    model = tiny("llama")
    state = torch.get_rng_state()
    quantize(model)
    model(**inputs_for(model))
    assert torch.equal(torch.get_rng_state(), state)


def test_printing_a_model_shows_what_is_quantized():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.GRU(64, 64))
    quantize(model, skip=["1"])
    kinds = [line.split(": ")[1].split("(")[0] for line in str(model).splitlines()[1:-1]]
    assert kinds == ["int8 Linear", "Linear", "int8 GRU"]
    quantize(model := tiny("gpt2"))
    assert "(c_attn): int8 Conv1D(" in str(model)
    quantize(model := tiny("llama"), weights="int4")
    assert "int4 Linear(" in str(model)


def test_a_report_that_quantizes_little_tells_where_the_rest_is():
    model = nn.ModuleList([nn.Conv2d(64, 64, 3), nn.Linear(192, 96), nn.Linear(64, 64)])
    model.register_parameter("own", nn.Parameter(torch.ones(96, 96)))
    assert str(quantize(model, skip=["1"])).splitlines()[-3:] == [
        "54% are floats in Conv2d. Try a static int8 engine for them, such as OpenVINO or ONNX "
        "Runtime's quantize_static.",
        "27% are floats in Linear. Try removing the cause that is given above, such as a pattern "
        "in skip.",
        "13% are floats in ModuleList. If the model multiplies by them, try holding them in "
        "linear layers.",
    ]
    most = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 320)])
    assert "are floats" not in str(quantize(most, skip=["0"]))
