"""Quantized models of sentence-transformers: their padding, and their folders."""

import pytest

from onepass.torch import quantize
from test_torch_padding import WIDTH, close, rows_computed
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
    if part in ("0.model.encoder", "2.linear"):
        model.save(str(folder), create_model_card=False)
    else:
        with pytest.raises(RuntimeError, match="turned off"):
            model.save(str(folder))
    assert part or files_in(folder) == before
    found = library.SentenceTransformer(str(folder)).encode(["a b"], convert_to_tensor=True)
    assert (found - expected).norm() < 0.03 * expected.norm()
