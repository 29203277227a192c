"""Quantized models of sentence-transformers: their padding, and their folders."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onepass._cli import main
from onepass.torch import quantize
from padding_models import WIDTH, close, rows_computed
from tiny_models import saved_bert

pytest.importorskip("transformers", "5")
library = pytest.importorskip("sentence_transformers", "6")
modules = library.sentence_transformer.modules
TEXTS = ["a b c d e", "a", "b c", "c a b", "e e e e e e", "d", "a c", "e d c b"]
REAL_TOKENS = sum(len(text.split()) + 2 for text in TEXTS)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken", "weightedmean"])
def test_encode_skips_the_padding(pooling, tmp_path):
    encoder = library.SentenceTransformer(saved_bert(tmp_path))[0]
    parts = [
        encoder,
        modules.Pooling(WIDTH, pooling),
        modules.Dense(WIDTH, 16),
        modules.Normalize(),
    ]
    model = library.SentenceTransformer(modules=parts)
    options = {"batch_size": 4, "convert_to_tensor": True}
    expected = model.encode(TEXTS, **options)
    tokens = model.encode(TEXTS, output_value="token_embeddings", **options)
    everything = model.encode(TEXTS, output_value=None, batch_size=4)
    quantize(model)
    with rows_computed() as rows:
        close(model.encode(TEXTS, **options), expected)
        found = model.encode(TEXTS, output_value="token_embeddings", **options)
    assert sum(rows) == 4 * REAL_TOKENS
    for pair in zip(found, tokens, strict=True):
        close(*pair)
    found = model.encode(TEXTS, output_value=None, batch_size=4)
    for ours, right in zip(found, everything, strict=True):
        close(ours["token_embeddings"], right["token_embeddings"])


@pytest.mark.parametrize("part", [lambda reranker: reranker, lambda reranker: reranker.model])
def test_predict_skips_the_padding(part, tmp_path):
    folder = saved_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    model, pairs = library.CrossEncoder(folder), [("a", text) for text in TEXTS]
    expected = model.predict(pairs, convert_to_tensor=True)
    quantize(part(model))
    model.predict(pairs)
    with rows_computed() as rows:
        close(model.predict(pairs, convert_to_tensor=True), expected)
    assert rows == [REAL_TOKENS + 2 * len(TEXTS)] * 2


def files_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}


@pytest.mark.parametrize("part", ["", "0", "0.model", "0.model.encoder", "2", "2.linear"])
@pytest.mark.filterwarnings("ignore:onepass")
def test_a_sentence_transformer_is_refused_or_saves_what_loads(part, tmp_path):
    folder = tmp_path / "saved"
    encoder = library.SentenceTransformer(saved_bert(tmp_path))[0]
    model = library.SentenceTransformer(
        modules=[encoder, modules.Pooling(48), modules.Dense(48, 16)]
    )
    model.save(str(folder), create_model_card=False)
    before, expected = files_in(folder), model.encode(["a b"], convert_to_tensor=True)
    quantize(model.get_submodule(part), skip=[] if part else ["0"])
    if part != "2":
        model.save(str(folder), create_model_card=False)
    else:
        with pytest.raises(RuntimeError, match="turned off"):
            model.save(str(folder))
        assert part or files_in(folder) == before
    found = library.SentenceTransformer(str(folder)).encode(["a b"], convert_to_tensor=True)
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_both_kinds_load_in_one_line_with_the_same_bits_and_skip_their_padding(tmp_path):
    encoder = library.SentenceTransformer(saved_bert(tmp_path / "bert"))[0]
    parts = [encoder, modules.Pooling(WIDTH, "mean"), modules.Dense(WIDTH, 16)]
    scorer = saved_bert(tmp_path / "scorer", "BertForSequenceClassification", num_labels=1)
    pairs = [("a", text) for text in TEXTS]
    for model, call, tokens in (
        (library.SentenceTransformer(modules=parts), lambda m: m.encode(TEXTS), REAL_TOKENS),
        (library.CrossEncoder(scorer), lambda m: m.predict(pairs), REAL_TOKENS + 2 * len(TEXTS)),
    ):
        kind, folder = type(model), tmp_path / type(model).__name__
        model.save(f"{folder}-float")
        assert main(["quantize", f"{folder}-float", f"{folder}-command"]) == 0
        quantize(model)
        model.save(str(folder))
        expected = call(model)
        for loaded in (kind(str(folder)), kind(f"{folder}-command")):
            with rows_computed() as rows:
                assert (call(loaded) == expected).all()
            assert rows == [tokens] * 2


def test_the_command_quantizes_each_model_in_the_subfolders(tmp_path, capsys):
    routes = [
        [modules.Transformer(saved_bert(tmp_path / name)), modules.Pooling(WIDTH, "mean")]
        for name in "qd"
    ]
    model = library.SentenceTransformer(modules=[modules.Router.for_query_document(*routes)])
    source, target, again = (str(tmp_path / name) for name in ("float", "int8", "again"))
    model.save(source, create_model_card=False)
    assert main(["quantize", source, target]) == 0
    assert capsys.readouterr().out.count("weights are in int8") == 2
    quantize(model)
    loaded = library.SentenceTransformer(target)
    assert (loaded.encode_query(TEXTS) == model.encode_query(TEXTS)).all()
    assert (loaded.encode_document(TEXTS) == model.encode_document(TEXTS)).all()
    assert main(["quantize", target, again]) == 1
    assert "holds no float model" in capsys.readouterr().err
    assert main(["quantize", source, again, "--class=AutoModel"]) == 1
    assert "--class is for Transformers" in capsys.readouterr().err


def test_dasks_workers_get_the_bits_of_one_process(tmp_path):
    pytest.importorskip("distributed")
    model = library.SentenceTransformer(saved_bert(tmp_path / "bert"))
    quantize(model)
    model.save(str(tmp_path / "int8"))
    (tmp_path / "corpus").write_text("\n".join(TEXTS * 70))
    script = Path(__file__).parents[3] / "examples" / "dask_embeddings.py"
    command = [sys.executable, script, "int8", "corpus", "out.npy", "--check"]
    printed = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout
    assert "have the bits of one process" in printed
    assert abs(np.load(tmp_path / "out.npy")[: len(TEXTS)] - model.encode(TEXTS)).max() < 1e-5
