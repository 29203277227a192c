"""`onepass quantize` on folders loses nothing that they hold, or writes nothing."""

import json

import pytest
import torch

from onepass._cli import main
from onepass.torch import quantize
from tiny_models import result_of, saved_bert, tiny

transformers = pytest.importorskip("transformers", "5")
pytestmark = pytest.mark.usefixtures("no_grad")


def run(folder, *options):
    return main(["quantize", str(folder / "float"), str(folder / "int8"), *options])


def test_the_command_writes_a_folder_with_its_tokenizer(tmp_path, capsys):
    source = saved_bert(tmp_path / "float", "BertForSequenceClassification")
    assert main(["quantize", source, str(tmp_path / "int8"), "--skip=classifier"]) == 0
    assert "weights are in int8" in capsys.readouterr().out
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "int8")
    stock = type(model).from_pretrained(source)
    quantize(stock, skip=["classifier"])
    assert torch.equal(result_of(model), result_of(stock))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "int8")("a b").input_ids == [
        2,
        5,
        6,
        3,
    ]
    for arguments, words in (
        ([source, source], "it exists"),
        ([source, "--check", tmp_path / "new"], "--check is for ONNX files"),
        ([source, "--skip=nothing", tmp_path / "new"], "matches no module"),
        ([source, "--class=BertConfig", tmp_path / "new"], "has no model class BertConfig"),
        ([source, "--class=AutoModelX", tmp_path / "new"], "has no model class AutoModelX"),
        (["a.onnx", "--class=AutoModel", tmp_path / "new"], "not for ONNX"),
        ([tmp_path / "int8", tmp_path / "new"], "is quantized already"),
    ):
        assert main(["quantize", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"float", "int8"}


def test_a_tokenizer_that_is_a_vocabulary_alone_is_written(tmp_path):
    tiny("bert").save_pretrained(tmp_path / "float")
    (tmp_path / "float" / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nb\na\n")
    assert run(tmp_path) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "int8")
    assert tokenizer("a b").input_ids == [2, 6, 5, 3]


@pytest.mark.parametrize(
    ("saved", "declared", "wanted", "lost"),
    [
        ("BertForPreTraining", ["BertForMaskedLM"], "AutoModel", "bert.pooler"),
        ("BertForSequenceClassification", None, "BertForSequenceClassification", "classifier"),
    ],
)
def test_weights_that_the_declared_class_lacks_need_a_class(
    saved, declared, wanted, lost, tmp_path, capsys
):
    source, file = saved_bert(tmp_path / "float", saved), tmp_path / "float" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"architectures": declared}))
    assert run(tmp_path) == 1
    assert f"would lose, such as {lost}" in capsys.readouterr().err
    assert not (tmp_path / "int8").exists()
    assert run(tmp_path, "--class", wanted) == 0
    stock, loaded = map(getattr(transformers, wanted).from_pretrained, (source, tmp_path / "int8"))
    quantize(stock)
    tokens = torch.tensor([[2, 5, 3]])
    assert torch.equal(loaded(tokens)[-1], stock(tokens)[-1])


def test_an_adapter_is_refused_by_the_command_and_named_by_save_pretrained(tmp_path, capsys):
    peft = pytest.importorskip("peft")
    tiny("llama").save_pretrained(source := tmp_path / "float")
    load = transformers.AutoModelForCausalLM.from_pretrained
    peft.get_peft_model(load(source), peft.LoraConfig()).save_pretrained(source)
    assert run(tmp_path) == 1
    assert "has a PEFT adapter" in capsys.readouterr().err
    assert not (tmp_path / "int8").exists()
    quantize(model := load(source))
    with pytest.warns(UserWarning, match="saves only this model's adapter"):
        model.save_pretrained(tmp_path / "adapter")


def test_the_adapters_of_a_speech_model_are_mentioned(tmp_path, capsys):
    sizes = {
        "hidden_size": 48,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "conv_dim": [8] * 7,
    }
    config = transformers.Wav2Vec2Config(**sizes, adapter_attn_dim=8, do_stable_layer_norm=True)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path / "float")
    assert run(tmp_path) == 0
    assert "adapters for other languages" in capsys.readouterr().out
