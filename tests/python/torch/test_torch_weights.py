"""Whatever loads, ties, wraps or writes an int8 weight takes effect, or raises."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import architectures
from onepass.torch import quantize
from tiny_models import DECODER, result_of, tiny
from torch_helpers import kernel_calls, randomized

pytestmark = pytest.mark.usefixtures("no_grad")
newest = pytest.mark.skipif(architectures.IS_OLDER, reason="it needs newer libraries")


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def quantized(model, **options):
    model = copy.deepcopy(model)
    quantize(model, **options)
    return model


def is_int8(module):
    return module.state_dict()["weight"].dtype == torch.int8


@pytest.mark.parametrize("width", [16, 50, 384])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_table_gives_each_row_within_its_rounding(width, dtype, target):
    stock = nn.Embedding(37, width, padding_idx=3, dtype=dtype)
    table, rows = quantized(stock), stock.weight.double()
    ids = torch.randint(37, (2, 50), dtype=torch.int32)
    assert is_int8(table)
    with kernel_calls() as calls:
        found = table(ids), table.weight[ids.long() - 37], table.weight.index_select(0, ids[0])
    assert calls == ["look_up"] * 3
    bound = rows.norm(dim=1) * (width**0.5 / 254 + (2**-8 if dtype == torch.bfloat16 else 0))
    assert ((found[0].double() - rows[ids]).norm(dim=-1) <= bound[ids]).all()
    assert torch.equal(found[0], found[1])
    assert torch.equal(found[0][0], found[2])
    assert (found[0].dtype, table(ids[:0]).shape) == (dtype, (0, 50, width))
    for index in (-1, 37):
        with pytest.raises(IndexError, match=f"the table has 37 rows, got {index}"):
            table(torch.tensor([index]))


def test_which_tables_stay_in_float():
    parts = {"large": nn.Embedding(999, 32), "small": nn.Embedding(9, 32)}
    parts |= {"narrow": nn.Embedding(999, 8), "bounded": nn.Embedding(999, 32, max_norm=1)}
    parts |= {"shared": nn.Embedding(999, 32), "head": nn.Linear(32, 999)}
    parts["head"].weight = parts["shared"].weight
    report = quantize(nn.ModuleDict(parts), skip=["head"])
    assert [entry.name for entry in report.quantized] == ["large"]
    assert len(report.left_in_float) == 5
    assert parts["head"].weight is parts["shared"].weight


@pytest.mark.parametrize("family", ["llama", "bert", "t5"])
def test_a_head_and_its_table_are_one_copy_however_they_are_kept(family):
    model = quantized(tiny(family))
    expected, other = result_of(model), quantized(tiny(family))
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    retied = copy.deepcopy(model)
    retied.tie_weights()
    for each in (model, other, retied, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert each.get_output_embeddings().weight is each.get_input_embeddings().weight
        assert is_int8(each.get_output_embeddings())
        assert torch.equal(result_of(each), expected)
    assert sum(t.shape == (1, 99, 48) for t in model.state_dict().values()) == 1
    model.half()
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("skip", [(), ["*.embed_tokens"]])
def test_a_tied_float_checkpoint_reaches_the_table_and_the_head(skip, tmp_path):
    stock = tiny("llama")
    safetensors.torch.save_model(stock, file := str(tmp_path / "model.safetensors"))
    state = {name: t for name, t in stock.state_dict().items() if name != "lm_head.weight"}
    for load in (
        lambda m: m.load_state_dict(state, strict=False),
        lambda m: safetensors.torch.load_model(m, file),
    ):
        model = quantized(tiny("llama"), skip=skip)
        assert not any(load(model))
        assert is_int8(model.lm_head)
        assert error(result_of(model), result_of(stock)) < 0.03


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(8, 8), lambda: nn.Embedding(8, 16), lambda: nn.GRUCell(8, 8)]
)
def test_a_write_that_would_be_lost_is_refused(make):
    layer = quantized(make())
    state = layer.state_dict()
    for tensor in (*state.values(), *layer.parameters()):
        for write in (lambda t: t.copy_(0 * t), lambda t: t.data.zero_(), lambda t: t[0].zero_()):
            with pytest.raises(RuntimeError, match="cannot be changed in place"):
                write(tensor)
        with pytest.raises(ValueError, match="read-only"):
            tensor.detach().numpy()[0] = 0
    torch.save(state, file := io.BytesIO())
    for tensors in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(state)):
        assert {type(tensor) for tensor in tensors.values()} == {torch.Tensor}


def test_a_swap_of_tensors_is_refused_and_changes_neither():
    layer, other = quantized(nn.Linear(8, 8)), nn.Parameter(torch.zeros(8, 8))
    for pair in ((layer.weight, other), (other, layer.weight)):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            torch.utils.swap_tensors(*pair)
    assert is_int8(layer)
    assert type(other) is nn.Parameter


def test_a_weight_holds_its_data_and_new_data_takes_effect():
    model = quantized(nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 32)))
    x, weight, new = torch.randn(2, 3, 32), model[0].weight, torch.randn(48, 32)
    alone = quantized(nn.Linear(32, 48)).weight  # Its module is gone.
    assert error(nn.functional.linear(x, alone), x @ (alone + 0).t()) < 0.02
    assert 48 * 32 <= alone.packed.nbytes < 2 * 48 * 32
    model(x)
    with pytest.warns(UserWarning, match="back in float"):
        weight.data = new
    assert model[0].weight is weight
    assert error(model(x), model[2]((x @ new.t() + model[0].bias).relu())) < 1e-6


@pytest.mark.filterwarnings("ignore:onepass")
def test_resized_embeddings_are_used_and_saved():
    stock = tiny("llama")
    model = quantized(stock)
    for each in (stock, model):
        each.resize_token_embeddings(104, mean_resizing=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert result_of(model).shape[-1] == 104
    assert error(result_of(model)[..., :99], result_of(stock)[..., :99]) < 0.03
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    other = quantized(stock)
    other.load_state_dict(state)
    assert torch.equal(result_of(other), result_of(model))


@newest
@pytest.mark.parametrize("is_meta", [False, True])
def test_the_config_decides_the_rotary_frequencies(is_meta):
    def llama(factor):
        rope = {"rope_type": "linear", "factor": factor, "rope_theta": 10.0}
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**DECODER, rope_parameters=rope)
        )

    state, expected = quantized(llama(1.0)).state_dict(), llama(8.0).model.rotary_emb.inv_freq
    with torch.device("meta" if is_meta else "cpu"):
        model = llama(8.0)
    quantize(model)
    model.load_state_dict(state, assign=True)
    assert torch.equal(model.model.rotary_emb.inv_freq, expected)


def test_rwkv_which_rescales_its_weights_at_its_first_call():
    sizes = {"vocab_size": 99, "hidden_size": 48, "num_hidden_layers": 3, "rescale_every": 1}
    stock = transformers.RwkvForCausalLM(transformers.RwkvConfig(**sizes)).eval()
    for module in stock.modules():
        module.reset_parameters() if isinstance(module, nn.Linear) else None
    model, tokens = quantized(stock), torch.arange(9)[None]  # Its trace must stop in its loop.
    assert is_int8(model.rwkv.blocks[2].attention.output)
    assert error(model(tokens).logits, stock(tokens).logits) < 0.03


@pytest.mark.parametrize("device_map", [None, {"": "cpu"}])
@pytest.mark.parametrize("form", ["float", "int8"])
def test_accelerates_loader(form, device_map, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    stock = tiny("llama")
    source = stock if form == "float" else quantized(stock)
    state = {n: t.clone() for n, t in source.state_dict().items() if n != "lm_head.weight"}
    safetensors.torch.save_file(
        state, file := str(tmp_path / "model.safetensors"), {"format": "pt"}
    )
    with accelerate.init_empty_weights():
        empty = tiny("llama")
    empty.tie_weights()
    quantize(empty)
    other = quantized(randomized(tiny("llama")))
    # Without a map Accelerate needs a model with weights, and with one it compares their shapes.
    models = [empty] * bool(device_map) + [other] * (form == "float" or not device_map)
    for model in models:
        accelerate.load_checkpoint_and_dispatch(model, file, device_map=device_map)
        assert error(result_of(model), result_of(source)) <= (0.03 if form == "float" else 0)
        assert all(is_int8(m) for m in model.modules() if isinstance(m, nn.Linear | nn.Embedding))


@newest
def test_pefts_adapters_stay_in_float_and_can_be_switched(tmp_path):
    peft = pytest.importorskip("peft")
    config = transformers.RobertaConfig(**DECODER, initializer_range=0.1)
    stock = transformers.RobertaForSequenceClassification(config).eval()
    options = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, lora_alpha=64)
    tuned = peft.get_peft_model(copy.deepcopy(stock), options).eval()
    tuned.classifier.modules_to_save["default"].out_proj.weight.neg_()
    tuned.save_pretrained(tmp_path / "adapter")
    expected = result_of(tuned)
    loaded = peft.PeftModel.from_pretrained(quantized(stock), tmp_path / "adapter")
    for model in (loaded, quantized(tuned)):
        query = model.roberta.encoder.layer[0].attention.self.query
        assert is_int8(query.base_layer)
        assert not is_int8(query.lora_A["default"])
        with model.disable_adapter():
            assert error(result_of(model), result_of(stock)) < 0.05
        assert error(result_of(model), expected) < 0.05
        model.save_pretrained(tmp_path / "again")
        saved = (
            safetensors.torch.load_file(tmp_path / n / "adapter_model.safetensors")
            for n in ("adapter", "again")
        )
        torch.testing.assert_close(*saved, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: nn.Linear(8, 8), torch.ones(1, 8)),
        (lambda: nn.Embedding(8, 16), torch.ones(1).long()),
        (lambda: nn.GRUCell(8, 8), torch.ones(1, 8)),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), torch.ones(1, 2, 8)),
    ],
)
def test_the_flag_for_gradients_is_accepted_and_only_a_backward_pass_raises(make, x):
    layer = quantized(make()).requires_grad_(True)
    assert all(parameter.requires_grad for parameter in layer.parameters())
    with torch.enable_grad():
        y = layer(x)
        with pytest.raises(RuntimeError, match="has no gradient"):
            (y * torch.ones(1, requires_grad=True)).sum().backward()
        assert not layer.requires_grad_(False)(x).requires_grad


def with_large_channels():
    """Two channels of each norm's result are large, as a trained model's are."""
    model = architectures.build("llama", has_head=True)
    for name, gamma in model.named_parameters():
        if "norm" in name:
            gamma[[3, 40]] *= 30
    for layer in (
        m
        for n, m in model.named_modules()
        if n.endswith(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"))
    ):
        layer.weight[:, [3, 40]] /= 8
    return model


def test_a_model_calibrates_itself_alike_each_time_and_leaves_no_trace():
    stock = with_large_channels().train()
    models = [copy.deepcopy(stock) for _ in range(3)]
    models[0].model.norm.register_forward_hook(lambda *_: torch.rand(1) is None or None)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    report = quantize(models[0])
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training for module in models[0].modules())
    assert "Random token ids calibrated" in str(report)
    try:
        torch.set_num_threads(1)
        torch.manual_seed(5)
        quantize(models[1])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*(dict(m.state_dict()) for m in models[:2]), atol=0, rtol=0)
    quantize(models[2], calibration=False)
    errors = [error(result_of(m.eval()), result_of(stock.eval())) for m in models[1:]]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize(("weights", "most"), [("int8", 0.02), ("int4", 0.2)])
def test_a_rare_token_in_channels_that_random_ids_leave_quiet_is_right(weights, most):
    stock = with_large_channels()
    stock.resize_token_embeddings(20_000, mean_resizing=False)
    table, first = stock.get_input_embeddings().weight, stock.model.layers[0]
    table[:, 8:16], table[-1, 8:16] = 0, 100
    row = first.input_layernorm(table[-1:])
    model = copy.deepcopy(stock)
    quantize(model, weights=weights)
    layer = model.model.layers[0].self_attn.v_proj
    assert layer.state_dict()["smooth_scale"].abs().std() > 0
    assert error(layer(row), first.self_attn.v_proj(row)) < most


@pytest.mark.parametrize(("first", "last"), [(1, 2), (None, 10**9)])
def test_random_ids_are_framed_by_the_special_tokens_that_the_table_has(first, last):
    model, seen = tiny("llama"), []
    model.config.bos_token_id, model.config.sep_token_id = first, last
    model.register_forward_pre_hook(
        lambda _, args, named: seen.append(named["input_ids"]), with_kwargs=True
    )
    assert "Random token ids calibrated" in str(quantize(model))
    assert (seen[0][:, [0, -1]].tolist() == [[1, 2]] * 2) == (first is not None)


def test_a_calibration_that_shows_no_gain_is_dropped():
    stock = with_large_channels()

    def mislead(_, args):
        """The first sequence alone has other large channels."""
        x = args[0].clone()
        x[0, :, 8:24] *= 1000
        return x

    stock.model.layers[0].mlp.register_forward_pre_hook(mislead)
    layer = quantized(stock).model.layers[0]
    scales = [
        part.state_dict()["smooth_scale"].abs()
        for part in (layer.mlp.up_proj, layer.self_attn.q_proj)
    ]
    assert [bool((scale == 1).all()) for scale in scales] == [True, False]


def test_a_decoder_of_speech_is_run_without_its_encoder_only_for_int4():
    assert "Random token ids" not in str(quantize(tiny("whisper")))
    assert quantize(tiny("whisper"), weights="int4").int4_weights


def test_a_model_that_needs_other_inputs_says_so():
    model = tiny("llama")
    model.model.register_forward_pre_hook(lambda *_: 1 / 0)
    assert "not calibrated, as random token ids alone raise ZeroDivisionError" in str(
        quantize(model)
    )
    assert is_int8(model.lm_head)


def test_two_weights_are_compared_without_their_floats(monkeypatch):
    stock = nn.Linear(16, 600)
    same, again = quantized(stock), quantized(stock)
    stock.weight[-1] += 1
    other = quantized(stock)
    monkeypatch.delattr(type(same.weight), "floats")
    assert torch.equal(same.weight, again.weight)
    assert not torch.equal(same.weight, other.weight)


def test_a_table_of_many_megabytes_is_large_in_any_model():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(32000, 512), nn.Linear(512, 2_000_000))
    assert len(quantize(model).quantized) == 2


def test_repeated_indices_get_the_same_rows():
    table, indices = quantized(nn.Embedding(9, 32)), torch.tensor([3, 3, 4, *[0] * 40, 4])
    assert torch.equal(table(indices), table(torch.arange(9))[indices])
