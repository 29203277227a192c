"""`weights="int4"`: which layers get it, its error, and its files."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import architectures
import onepass.torch
from onepass._cli import main
from onepass.torch import quantize
from tiny_models import result_of, tiny
from torch_helpers import kernel_calls

pytestmark = pytest.mark.usefixtures("no_grad")
DATA = Path(__file__).parents[1] / "data"
saves = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it cannot save")


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def in_int4(model, **options):
    model = copy.deepcopy(model)
    return model, quantize(model, weights="int4", **options)


def formats(model):
    return {name: t.dtype for name, t in model.state_dict().items() if t.dim() == 3}


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "bart"])
def test_a_model_equals_the_float_one_with_its_rounded_weights(family):
    stock = tiny(family)
    model, report = in_int4(stock)
    assert error(result_of(model), result_of(stock)) < 0.2
    linear = [entry.detail for entry in report.quantized if "table" not in entry.detail]
    assert linear.count("QuantizedLinear, in int4") > 0.7 * len(linear)
    assert f"{report.int4_weights / report.weights:.1%} in int4" in str(report)
    assert model.get_output_embeddings().state_dict()["weight"].dtype == torch.int8
    for name, weight in model.named_parameters():
        stock.get_parameter(name).copy_(weight)
    with kernel_calls() as calls:
        assert error(result_of(model), result_of(stock)) < 0.02
    assert {"run_program", "run_programs"} & {*calls}


@pytest.mark.skipif(architectures.IS_OLDER, reason="its layers may take other paths")
def test_steps_have_the_bits_of_a_prompt():
    model, _ = in_int4(architectures.build("qwen3", has_head=True))
    tokens = torch.arange(3, 23)[None]
    steps = model.generate(
        tokens, min_new_tokens=5, max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    assert torch.equal(torch.stack(steps.logits, 1), model(steps.sequences[:, :-1]).logits[:, -5:])


def test_calibration_protects_loud_channels_and_a_huge_token_keeps_its_layer_in_int8():
    stock = nn.ModuleDict({name: nn.Linear(256, 256, bias=False) for name in "abc"})

    class Three(nn.ModuleDict):
        def forward(self, loud, plain, huge):
            return self["a"](loud), self["b"](plain), self["c"](huge)

    def rows():
        loud, plain, huge = torch.randn(3, 200, 256)
        loud[:, :4] *= 40
        huge[0, 7] = 3000
        return loud, plain, huge

    stock = Three(stock)
    model, report = in_int4(stock, calibration=[rows()])
    assert [*formats(model).values()] == [torch.uint8, torch.uint8, torch.int8]
    assert "int4 would cost it most" in report.quantized[2].detail
    loud, plain, _ = map(error, model(*(x := rows())), stock(*x))
    assert loud < 0.04
    assert plain < 0.105


def test_layers_that_int4_does_not_take_are_in_int8_with_the_reason():
    stock = nn.Sequential(nn.Linear(16, 65), nn.Linear(65, 64), nn.Linear(64, 64))
    model, report = in_int4(stock, calibration=[torch.randn(99, 16)])
    assert [*formats(model).values()] == [torch.int8, torch.int8, torch.uint8]
    assert "its inputs are few or odd" in report.quantized[1].detail


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: tiny("llama"), {"weights": "int3"}, "must be 'int8' or 'int4', got 'int3'"),
        (lambda: tiny("llama"), {"calibration": False}, "int4 needs calibration"),
        (lambda: tiny("llama").to("meta"), {}, "int4 needs calibration"),
        (lambda: tiny("vit"), {}, "int4 needs calibration"),
        (lambda: nn.Linear(64, 64), {}, "int4 needs calibration"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(make, options, words):
    model = make()
    before = [type(each) for each in (*model.modules(), *model.parameters())]
    with pytest.raises(ValueError, match=words):
        quantize(model, **{"weights": "int4"} | options)
    assert [type(each) for each in (*model.modules(), *model.parameters())] == before


def test_a_second_call_changes_nothing():
    model, _ = in_int4(tiny("llama"))
    again, report = in_int4(model)
    assert not report.quantized
    assert torch.equal(result_of(again), result_of(model))


def test_every_way_of_saving_gives_the_same_bits():
    model, report = in_int4(stock := tiny("llama"))
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    assert 0 <= sum(t.nbytes for t in state.values()) - report.bytes_after < 100
    with torch.device("meta"):
        empty = tiny("llama")
    empty.tie_weights()
    quantize(empty)
    empty.load_state_dict(state, assign=True)
    for again in (empty, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert formats(again) == formats(model)
        assert torch.equal(result_of(again), result_of(model))
    with pytest.raises(RuntimeError, match="size mismatch"):
        stock.load_state_dict(state, strict=False)
    with pytest.warns(UserWarning, match="now in int8"):
        model.load_state_dict((stock := tiny("llama")).state_dict())
    assert error(result_of(model), result_of(stock)) < 0.03


@saves
def test_reading_saving_and_the_command_agree(tmp_path):
    model, _ = in_int4(stock := tiny("llama"))
    stock.save_pretrained(tmp_path / "float")
    model.save_pretrained(tmp_path / "saved", max_shard_size="8kB")
    assert not main(["quantize", f"{tmp_path}/float", f"{tmp_path}/written", "--weights", "int4"])
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = onepass.torch.OnepassConfig("int4")
    read = load(tmp_path / "float", quantization_config=config)
    for again in (read, load(tmp_path / "saved"), load(tmp_path / "written")):
        assert formats(again) == formats(model)
        assert torch.equal(result_of(again), result_of(model))


def test_the_command_refuses_int4_for_onnx(tmp_path, capsys):
    source = str(DATA / "float_table_v1.onnx")
    assert main(["quantize", source, str(tmp_path / "out.onnx"), "--weights", "int4"])
    assert "not for ONNX" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@saves
def test_the_stored_checkpoint_with_int4_and_experts_loads():
    folder = DATA / "checkpoint_int4_v1"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    sample = safetensors.torch.load_file(folder / "sample.safetensors")
    assert error(model(sample["tokens"]).logits, sample["logits"]) < 0.02
    state, stored = model.state_dict(), safetensors.torch.load_file(folder / "model.safetensors")
    assert {t.dim() for t in stored.values() if t.dtype == torch.uint8} == {3, 4}
    torch.testing.assert_close({n: state[n].clone() for n in stored}, stored, atol=0, rtol=0)
