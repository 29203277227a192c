"""Saving and loading a quantized model."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from onepass.torch import quantize
from tiny_models import inputs_for, tiny

pytestmark = pytest.mark.usefixtures("no_grad")
DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("family", ["bert", "llama", "gpt2", "t5", "whisper"])
def test_every_way_of_saving_gives_the_same_bits(family):
    model = tiny(family)
    inputs = inputs_for(model)
    quantize(model, calibration=[inputs])
    expected = model(**inputs)[0]
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))

    with torch.device("meta"):
        assigned, emptied = tiny(family), tiny(family)
    other = tiny(family)
    for empty in (assigned, emptied, other):
        empty.tie_weights()  # Transformers 5.0 ties nothing on the meta device.
        quantize(empty)
    assigned.load_state_dict(state, assign=True)
    emptied.to_empty(device="cpu").load_state_dict(state)
    other.load_state_dict(state)
    for again in (
        assigned,
        emptied,
        other,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(again(**inputs)[0], expected)
        # to_empty unties weights, which then have all their names.
        saved = {
            name: t
            for name, t in again.state_dict().items()
            if again is not emptied or name in state
        }
        torch.testing.assert_close(saved, state, rtol=0, atol=0)


@pytest.mark.parametrize("make", [lambda: nn.Linear(384, 384), lambda: nn.LSTM(384, 384)])
def test_the_floats_are_freed_and_the_file_is_a_quarter(make):
    layer = make()
    floats = [weakref.ref(weight.untyped_storage()) for weight in layer.parameters()]
    before = sum(weight.nbytes for weight in layer.parameters())
    gc.disable()
    try:
        quantize(layer)
        assert not any(storage() for storage in floats)
    finally:
        gc.enable()
    for saved in (layer.state_dict(), layer):
        torch.save(saved, file := io.BytesIO())
        assert file.tell() < 0.27 * before


def test_a_float_checkpoint_loads_into_a_quantized_model():
    stock, model = tiny("llama"), tiny("llama")
    quantize(model)
    model.load_state_dict(stock.state_dict())
    quantize(stock, calibration=False)
    assert torch.equal(model(**inputs_for(model))[0], stock(**inputs_for(model))[0])


def test_a_model_from_the_meta_device_says_that_it_has_no_weights():
    layer = nn.Linear(4, 4, device="meta")
    quantize(layer)
    with pytest.raises(RuntimeError, match="has no weights yet"):
        layer(torch.ones(4))
    stock = nn.Linear(4, 4)
    layer.load_state_dict(stock.state_dict())
    torch.testing.assert_close(layer(torch.ones(4)), stock(torch.ones(4)), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.pop("weight_scale"), "weight_scale is missing"),
        (lambda state: state.update(weight=state["weight"][:, :3]), r"must hold torch.int8 \[1, 6"),
        (lambda state: state.update(weight=state["weight"].float()), "must hold torch.int8"),
        (lambda state: state["weight_scale"].fill_(torch.nan), "not finite"),
        (lambda state: state["smooth_scale"].zero_(), "smooth_scale must be finite and not zero"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(change, words):
    layer, x = nn.Linear(4, 6), torch.randn(4)
    quantize(layer)
    state, before = copy.deepcopy(layer.state_dict()), layer(x)
    change(state)
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer(x), before)


def test_no_checkpoint_reloads_with_random_weights():
    model = tiny("llama")
    quantize(model)
    with pytest.raises(RuntimeError, match="size mismatch"):
        tiny("llama").load_state_dict(model.state_dict(), strict=False)


@pytest.mark.parametrize(
    ("family", "part"),
    [("llama", "model.layers.0"), ("llama", "model"), ("bert", "bert"), ("gpt2", "transformer")],
)
def test_the_parent_of_a_quantized_part_saves_a_checkpoint_that_loads(family, part, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path)
    quantize(model.get_submodule(part))
    with pytest.warns(UserWarning, match="rounded weights as floats"):
        model.save_pretrained(tmp_path)
    loaded, problems = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    found, expected = (each(**inputs_for(model))[0] for each in (loaded, model))
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert torch.int8 in {tensor.dtype for tensor in model.state_dict().values()}
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(RuntimeError, match="turned off"):
        model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}


def stored_model():
    """Every kind of int8 module, and a tie."""
    model = nn.ModuleDict(
        {
            "block": nn.Sequential(
                nn.LayerNorm(8), nn.Linear(8, 133), nn.GELU(), nn.Linear(133, 8)
            ),
            "conv1d": Conv1D(5, 8),
            "lstm": nn.LSTM(8, 6, 2, bidirectional=True, proj_size=4),
            "gru": nn.GRU(8, 6),
            "lstm_cell": nn.LSTMCell(8, 6),
            "gru_cell": nn.GRUCell(8, 6),
            "norm": nn.LayerNorm(8),
        }
    )
    model["norm"].weight = model["block"][0].weight
    return model.eval()


def results_of(model):
    x = torch.linspace(-2, 3, 24).view(3, 8)
    return {name: torch.utils._pytree.tree_leaves(part(x))[0] for name, part in model.items()}


def test_files_of_version_1_load():
    state = safetensors.torch.load_file(DATA / "int8_state_v1.safetensors")
    floats = {name: state.pop(f"result.{name}") for name in stored_model()}
    with torch.device("meta"):
        loaded = stored_model()
    quantize(loaded)
    loaded.load_state_dict(state, assign=True)
    for model in (loaded, pickle.loads((DATA / "int8_modules_v1.pickle").read_bytes())):
        torch.testing.assert_close(results_of(model), floats, atol=0.02, rtol=0)
        torch.testing.assert_close(dict(model.state_dict()), state, atol=0, rtol=0)
