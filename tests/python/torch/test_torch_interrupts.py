"""A conversion that is interrupted anywhere, and converted models in other processes."""

import contextlib
import copy
import itertools
import linecache
import os
import sys

import pytest
import safetensors.torch
import torch
import transformers
from torch import multiprocessing, nn
from torch.nn.utils import prune

import onepass.torch
from onepass.torch import fuse, quantize
from onepass.torch._checkpoints import is_savable, refuse_save_pretrained
from tiny_models import TEXT, inputs_for, tiny
from torch_helpers import assert_results, randomized

pytestmark = pytest.mark.usefixtures("no_grad")
PACKAGE = os.path.dirname(onepass.torch.__file__)


class Tagger(transformers.BertForMaskedLM):
    """It has ties, a transient buffer, blocks, and a recurrent layer that reads the padding."""

    def __init__(self):
        super().__init__(transformers.BertConfig(**TEXT | {"num_hidden_layers": 1}))
        self.lstm = nn.LSTM(48, 24, batch_first=True, bidirectional=True)
        self.other = nn.Embedding(99, 48)
        self.other.weight = self.bert.embeddings.word_embeddings.weight

    def forward(self, input_ids, attention_mask):
        return self.cls(self.lstm(self.bert(input_ids, attention_mask)[0])[0])


def traced(call, on_line):
    """Calls `on_line` before each line of onepass.torch that `call` runs."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # Raising as a `with` ends would skip its `__exit__`, which a signal cannot do.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if event == "line" and not text.lstrip().startswith("with "):
            on_line((frame.f_code, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)


def fingerprint(model):
    return [
        (type(m), m.training, len(m._forward_pre_hooks), "save_pretrained" in vars(m))
        for m in model.modules()
    ]


WRITERS = {
    "quantize": ["commit", "_convert", "_convert_all", "guarded", "allow_skipping"],
    "calibrated": ["_observed", "undo"],
    "fuse": ["commit", "_swap", "allow_skipping"],
}
"""Every line of these is tried, and some of all the others."""


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: quantize(model, skip_padding=True),
        lambda model: quantize(model, calibration=[inputs_for(model)]),
        lambda model: fuse(model, "int8", skip_padding=True),
    ],
    ids=["quantize", "calibrated", "fuse"],
)
def test_an_interrupt_leaves_a_model_that_a_second_call_finishes(convert, request):
    stock = randomized(Tagger())
    inputs, lines, finished = inputs_for(stock), [], copy.deepcopy(stock)
    expected = stock(**inputs)
    convert(finished)
    traced(lambda model=copy.deepcopy(stock): convert(model), lines.append)  # noqa: B008
    names = WRITERS[request.node.callspec.id]
    last = {line: i for i, line in enumerate(lines) if line[0].co_name in names}
    places = {*last.values(), *range(0, len(lines), len(lines) // 8)}
    for place, error in zip(sorted(places), itertools.cycle([KeyboardInterrupt, MemoryError])):
        model, left = copy.deepcopy(stock), itertools.count(lines[:place].count(lines[place]), -1)

        def interrupt(line, wanted=lines[place], left=left, error=error):
            if line == wanted and next(left) == 0:
                raise error

        # A probe takes any error for a reason to leave its module, and calibration names its cause.
        with torch.no_grad(), contextlib.suppress(error, ValueError):
            traced(lambda model=model: convert(model), interrupt)
        assert (model(**inputs) - expected).norm() < 0.05 * expected.norm(), lines[place]
        if torch.int8 in {tensor.dtype for tensor in model.state_dict().values()}:
            assert is_savable(model) or model.save_pretrained is refuse_save_pretrained
        convert(model)
        assert fingerprint(model) == fingerprint(finished), lines[place]
        assert model.state_dict().keys() == finished.state_dict().keys(), lines[place]
        assert (model(**inputs) - expected).norm() < 0.05 * expected.norm(), lines[place]
    assert len(places) > 15


def test_a_model_that_is_still_in_float_can_be_saved(tmp_path):
    def interrupt(line):
        if line[0].co_name == "_convert":
            raise MemoryError

    model = tiny("llama")
    with pytest.raises(MemoryError):
        traced(lambda: quantize(model), interrupt)
    model.save_pretrained(tmp_path)
    assert "model.norm.weight" in safetensors.torch.load_file(tmp_path / "model.safetensors")


def test_a_spawned_process_gets_the_same_bits():
    x = torch.randn(3, 2, 8)
    block = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    pruned, recurrent, fused = (
        nn.Linear(8, 8),
        nn.LSTM(8, 8),
        nn.Sequential(nn.LayerNorm(8), nn.GRU(8, 8)),
    )
    for model in (block, pruned, recurrent):
        quantize(model)
    prune.identity(pruned, "weight")
    fuse(fused, "int8")
    cases = [(model.share_memory(), (x,), model(x)) for model in (block, recurrent, fused)]
    cases.append((pruned, (x,), pruned(x)))
    process = multiprocessing.get_context("spawn").Process(target=assert_results, args=(cases,))
    process.start()
    process.join()
    assert process.exitcode == 0
