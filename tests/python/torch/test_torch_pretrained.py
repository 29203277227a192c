"""`save_pretrained` and `from_pretrained`, on int8 models."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import onepass.torch
from architectures import IS_OLDER
from onepass.torch import quantize
from tiny_models import DECODER, result_of, saved_bert, tiny

transformers = pytest.importorskip("transformers", "5")
pytestmark = pytest.mark.usefixtures("no_grad")
TESTS = Path(__file__).parents[1]
FAMILIES = ["bert", "llama", "gpt2", "t5", "whisper"]


def run(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=TESTS, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def saved(family, folder, **options):
    model = tiny(family)
    quantize(model, **options)
    model.save_pretrained(folder)
    return model


def is_int8(module):
    return module.state_dict()["weight"].dtype == torch.int8


LOAD = """
import sys, torch, transformers
from pathlib import Path
from tiny_models import inputs_for
torch.set_grad_enabled(False)
folders = [*Path(sys.argv[1]).iterdir()]
configs = {f: transformers.AutoConfig.from_pretrained(f) for f in folders}
kinds = {f: getattr(transformers, config.architectures[0]) for f, config in configs.items()}
for folder, kind in kinds.items():
    try:
        kind.from_pretrained(folder)
    except RuntimeError:
        continue
    sys.exit(f"{folder} loads without onepass")
import onepass.torch
for folder, kind in kinds.items():
    model = kind.from_pretrained(folder)
    assert torch.equal(model(**inputs_for(model))[0], torch.load(folder / "result.pt")), folder
"""


def test_a_fresh_process_gets_the_same_bits_and_without_onepass_an_error(tmp_path):
    for family in FAMILIES:
        model = tiny(family)
        quantize(model)
        model.save_pretrained(tmp_path / family, max_shard_size="20KB")
        assert len([*(tmp_path / family).glob("*.safetensors")]) > 1
        torch.save(result_of(model), tmp_path / family / "result.pt")
    run(LOAD, tmp_path)


def test_options_ties_and_the_generation_config_come_back(tmp_path):
    model = tiny("llama")
    for parameter in model.parameters():  # Rotary frequencies always load in float32.
        parameter.data = parameter.data.bfloat16()
    model.generation_config.max_length = 11
    quantize(model, skip=["*.0.mlp"], skip_padding=True)
    model.save_pretrained(tmp_path / "first")
    loaded, problems = type(model).from_pretrained(tmp_path / "first", output_loading_info=True)
    assert not any(problems.values())
    assert not loaded.training
    assert loaded.generation_config.max_length == 11
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert [is_int8(layer.mlp.up_proj) for layer in loaded.model.layers] == [False, True]
    assert torch.equal(result_of(loaded), result_of(model))
    loaded.save_pretrained(tmp_path / "second")
    for name in ("model.safetensors", "config.json"):
        read = (
            safetensors.torch.load_file if "safe" in name else lambda p: json.loads(p.read_text())
        )
        first, second = (read(tmp_path / folder / name) for folder in ("first", "second"))
        torch.testing.assert_close(first, second) if "safe" in name else None
        assert first.keys() == second.keys()
    assert second["quantization_config"]["skip_padding"] is True


def test_another_class_takes_its_part_and_a_pipeline_runs(tmp_path):
    model = transformers.AutoModelForMaskedLM.from_pretrained(
        saved_bert(tmp_path, "BertForMaskedLM")
    )
    quantize(model, skip_padding=True)
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(result_of(base), result_of(model.bert))
    assert not result_of(base)[1, 5:].any()
    assert not is_int8(base.pooler.dense)
    assert (
        transformers.pipeline("fill-mask", str(tmp_path), device="cpu")("a [MASK] c")[0]["score"]
        > 0
    )


@pytest.mark.parametrize("family", ["bert", "llama", "gpt2"])
def test_a_float_checkpoint_is_quantized_as_it_is_read(family, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(
        tmp_path, quantization_config=onepass.torch.OnepassConfig()
    )
    assert loaded.onepass_report.quantized == quantize(model).quantized
    assert torch.equal(result_of(loaded), result_of(model))


def test_a_file_in_16_bits_gives_a_model_in_float32(tmp_path):
    model = tiny("llama")
    model.load_state_dict({n: t.bfloat16() for n, t in model.state_dict().items()})
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path)
    config = onepass.torch.OnepassConfig(skip=["*.0.mlp"])
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.float32, quantization_config=config)
    quantize(model, skip=["*.0.mlp"])
    assert {p.dtype for p in loaded.parameters()} == {torch.float32}
    assert torch.equal(result_of(loaded), result_of(model))


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-99])


def flip_a_bit(folder):
    contents = bytearray((file := folder / "model.safetensors").read_bytes())
    contents[-99] ^= 1
    file.write_bytes(contents)


def drop_a_tensor(folder):
    with safetensors.safe_open(file := folder / "model.safetensors", "pt") as opened:
        metadata = opened.metadata()
    state = safetensors.torch.load(file.read_bytes())
    del state["model.norm.weight"]
    safetensors.torch.save_file(state, file, metadata)


def edit(folder, change):
    config = json.loads((file := folder / "config.json").read_text())
    change(config)
    file.write_text(json.dumps(config))


def drop_the_metadata(folder):
    file = folder / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load(file.read_bytes()), file)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (truncate, "is damaged"),
        (flip_a_bit, "is damaged: its tensors are not those that were saved"),
        (drop_a_tensor, "is damaged"),
        (drop_the_metadata, "lacks the metadata"),
        (lambda f: edit(f, lambda c: c["quantization_config"].update(version=2)), "newer onepass"),
        (
            lambda f: edit(f, lambda c: c["quantization_config"].update(weights="x")),
            "must be 'int8'",
        ),
        (lambda f: edit(f, lambda c: c.update(intermediate_size=64)), "must hold|does not fit"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_an_error(damage, words, tmp_path):
    model = saved("llama", tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=words):
        type(model).from_pretrained(tmp_path)


def test_the_checkpoint_of_version_1_loads():
    folder = TESTS / "data" / "checkpoint_v1"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    sample = safetensors.torch.load_file(folder / "sample.safetensors")
    torch.testing.assert_close(model(sample["tokens"]).logits, sample["logits"], atol=0.01, rtol=0)
    state = model.state_dict()
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    torch.testing.assert_close(
        {name: state[name].clone() for name in stored}, stored, atol=0, rtol=0
    )


MEASURE = """
import os, sys, torch
import onepass.torch
import transformers
torch.set_grad_enabled(False)

def kilobytes(file, *names):
    return sum(int(line.split()[1]) for line in open(file) if line.startswith(names))

def load(folder):
    options = {"quantization_config": onepass.torch.OnepassConfig()} if "float" in folder else {}
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder, dtype=torch.float32, **options)
    model(torch.ones(1, 4).long())
    return model

load(sys.argv[1])  # The fixed costs: imports, and the first traces.
for folder in sys.argv[2:]:
    open("/proc/self/clear_refs", "w").write("5")
    before = kilobytes("/proc/self/status", "VmRSS")
    model = load(folder)
    print(1024 * (kilobytes("/proc/self/status", "VmHWM") - before), flush=True)
    if os.fork() == 0:
        model(torch.ones(1, 4).long())
        print(1024 * kilobytes("/proc/self/smaps_rollup", "Private_Dirty"), flush=True)
        os._exit(0)
    os.wait()
    del model
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_file_is_a_quarter_and_its_weights_are_held_once(tmp_path):
    sizes = DECODER | {"hidden_size": 768, "intermediate_size": 3072, "head_dim": 64}
    sizes |= {"vocab_size": 80000, "num_hidden_layers": 4, "tie_word_embeddings": True}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.save_pretrained(tmp_path / "float")
    quantize(model, calibration=False)
    model.save_pretrained(tmp_path / "int8")
    saved("llama", tmp_path / "small")
    int8, floats = ((tmp_path / n / "model.safetensors").stat().st_size for n in ("int8", "float"))
    assert int8 < 0.26 * floats
    peak, in_child = map(int, run(MEASURE, tmp_path / "small", tmp_path / "int8").split())
    assert IS_OLDER or peak < 1.2 * int8  # An older loader copies each tensor as it reads it.
    assert in_child < 0.5 * int8
