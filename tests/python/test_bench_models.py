"""`onepass bench-models`, on a tiny model in a folder."""

import json
import re
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

import onepass.torch
from onepass import _timing
from onepass._cli import main
from onepass.bench._models import chart, contenders, contest, data
from tiny_models import DECODER, TEXT


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder")
    words = dict.fromkeys(["[PAD]", "[UNK]", *" ".join(data.sentences()).split()])
    vocabulary = dict(zip(words, range(TEXT["vocab_size"]), strict=False))
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]")
    tokenizer.save_pretrained(path)
    transformers.BertModel(transformers.BertConfig(**TEXT)).save_pretrained(path)
    return str(path)


@pytest.fixture(autouse=True)
def _process_as_it_was():
    threads = torch.get_num_threads()
    with mock.patch.object(_timing, "keep_freed_memory"):
        yield
    torch.set_num_threads(threads)


def test_it_prints_speed_error_and_size_and_says_why_a_peer_is_missing(folder, tmp_path, capsys):
    def broken(*_):
        raise RuntimeError("no such kernel")

    options = ["--peer", "torchao", "--threads", "1", "--rounds", "1"]
    options += ["--plot", str(tmp_path / "out.png")]
    with mock.patch.dict(contenders.PYTORCH, torchao=broken):
        assert main(["bench-models", folder, *options, "--json", str(tmp_path / "out.json")]) == 0
    printed = capsys.readouterr().out
    assert "| 1 - cosine | MB | short on 1, ms | full on 1, ms | ragged on 1, ms |" in printed
    assert "torchao is left out: it failed with RuntimeError: no such kernel." in printed
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    _, result = json.loads((tmp_path / "out.json").read_text())
    assert 0 < result["errors"]["onepass"] < 1e-4
    assert result["sizes"]["onepass"] < result["sizes"]["PyTorch"]
    assert set(result["times"]["ragged"]["1"]) == {"PyTorch", "onepass", "onepass, float"}


def test_the_chart_shows_the_strongest_peer_even_if_it_wins_or_has_no_error():
    times = {"PyTorch": [8.0], "onepass": [2.0], "onepass, float": [0.5]}
    result = contest.Result("owner/model", "KL", {"PyTorch": 0, "onepass": 0.002})
    result.times = {"greedy": {1: times, 2: times | {"CTranslate2": [1.0]}}, "beams": {2: times}}
    assert list(chart.bars(result)) == [
        ("model: greedy", 0.5, "0.50 over CTranslate2"),
        ("model: beams", 4, "4.00 over PyTorch (error 0.002 against 0)"),
    ]


def test_a_language_model_has_a_long_context_beams_and_a_share_of_the_bandwidth(
    folder, tmp_path, capsys
):
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    sizes = DECODER | {"max_position_embeddings": 300}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(tmp_path)
    assert main(["bench-models", str(tmp_path), "--peer=PyTorch", "--threads=1", "--rounds=1"]) == 0
    printed = capsys.readouterr().out
    assert "| after 16 on 1, ms | after 268 on 1, ms | 4 beams on 1, ms |" in printed
    assert re.search(r"Our share of the bandwidth \|  \|  \|  \| \d+% \| \d+% \|  \|", printed)


def test_a_run_that_stops_halfway_replaces_no_file(folder, tmp_path):
    old, new = tmp_path / "old.json", tmp_path / "new.md"
    old.write_text("a whole run")
    options = ["--peer=PyTorch", "--errors-only", f"--json={old}", f"--markdown={new}"]
    assert main(["bench-models", folder, str(tmp_path / "no" / "model"), *options]) == 1
    assert old.read_text() == "a whole run"
    assert "1 - cosine" in new.read_text()


def test_a_wrong_result_is_not_timed(folder, capsys):
    def spoil(model, **_):
        model.embeddings.LayerNorm.weight.neg_()

    with mock.patch.object(onepass.torch, "quantize", spoil):
        assert main(["bench-models", folder, "--peer", "PyTorch"]) == 1
    printed = capsys.readouterr()
    assert "onepass is wrong" in printed.err
    assert "timing" not in printed.err
