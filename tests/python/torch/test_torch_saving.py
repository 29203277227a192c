"""What `save_pretrained` writes loads again as it was, and spoils nothing beside it."""

import copy

import pytest
import torch

from onepass.torch import quantize
from tiny_models import DECODER, result_of, tiny

transformers = pytest.importorskip("transformers", "5")
pytestmark = pytest.mark.usefixtures("no_grad")
TOKENS = torch.arange(3, 15)[None]


def quantized(model):
    quantize(model, calibration=False)
    return model


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_table_that_scales_its_rows_gets_its_scale_back(tmp_path):
    config = transformers.Gemma3TextConfig(**DECODER | {"num_hidden_layers": 1})
    model = quantized(transformers.Gemma3TextModel(config).eval())
    assert model.embed_tokens.state_dict()["weight"].dtype == torch.int8
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(loaded.embed_tokens(TOKENS), model.embed_tokens(TOKENS))


def marian():
    sizes = {"vocab_size": 300, "d_model": 32, "max_position_embeddings": 512}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 0, f"{part}_attention_heads": 2}
    config = transformers.MarianConfig(**sizes, pad_token_id=0, decoder_start_token_id=0)
    return transformers.MarianMTModel(config).eval()


def test_a_table_that_checkpoints_leave_out_stays_in_float(tmp_path):
    model = marian()
    assert "its checkpoints leave it out" in str(quantize(model, calibration=False))
    model.save_pretrained(tmp_path)
    models = model, type(model).from_pretrained(tmp_path)
    assert torch.equal(*(each(TOKENS, decoder_input_ids=TOKENS)[0] for each in models))


def test_such_a_table_in_int8_is_refused_by_name(tmp_path):
    model = marian()
    quantize(model.model.encoder, calibration=False)
    with pytest.raises(ValueError, match=r"leaves model\.encoder\.embed_positions out"):
        quantized(model).save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_a_given_state_is_saved_or_refused(tmp_path):
    model, best = quantized(tiny("llama")), tiny("llama")
    for parameter in best.parameters():
        parameter.neg_()
    with pytest.raises(ValueError, match="differs from the int8 model's in"):
        model.save_pretrained(tmp_path, state_dict=best.state_dict())
    assert not contents(tmp_path)
    model.save_pretrained(tmp_path, state_dict=quantized(best).state_dict())
    assert torch.equal(result_of(type(model).from_pretrained(tmp_path)), result_of(best))


def test_a_float_model_with_the_same_config_is_not_marked(tmp_path):
    model = tiny("llama")
    twin = type(model)(model.config)
    quantized(model).save_pretrained(tmp_path)
    assert "quantization_config" in (tmp_path / "config.json").read_text()
    assert getattr(twin.config, "quantization_config", None) is None


def test_floats_still_load_beside_an_int8_variant(tmp_path):
    stock = tiny("llama")
    stock.save_pretrained(tmp_path)
    model = quantized(copy.deepcopy(stock))
    model.save_pretrained(tmp_path, variant="int8")
    variant = type(stock).from_pretrained(tmp_path, variant="int8")
    assert torch.equal(result_of(variant), result_of(model))
    with pytest.warns(UserWarning, match="loaded in float"):
        loaded = type(stock).from_pretrained(tmp_path)
    assert torch.equal(result_of(loaded), result_of(stock))
    loaded.save_pretrained(tmp_path / "again")
    assert "quantization_config" not in (tmp_path / "again" / "config.json").read_text()


def test_shards_that_an_earlier_file_would_hide_are_refused(tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="in place of the shards"):
        quantized(model).save_pretrained(tmp_path, max_shard_size="20KB")
    assert contents(tmp_path) == before
