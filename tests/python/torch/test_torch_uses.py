"""Every kind of changed module, through everything that users do to modules, against the stock one.

A new kind of module is one more entry in SUBJECTS, and a new use is one more function under @use.
"""

import copy
import io
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import transformers
from diffusers.models.activations import GEGLU
from diffusers.models.resnet import ResnetBlock2D
from torch import fx, nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.bert.modeling_bert import BertLayer, BertSelfOutput
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.phi3.modeling_phi3 import Phi3MLP
from transformers.models.t5.modeling_t5 import T5DenseGatedActDense
from transformers.models.wav2vec2.modeling_wav2vec2 import (
    Wav2Vec2GroupNormConvLayer,
    Wav2Vec2NoLayerNormConvLayer,
)
from transformers.pytorch_utils import Conv1D

from onepass import _core
from onepass.torch import _stored, fuse, quantize, unfuse
from torch_helpers import quantized, randomized

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]


class Subject(NamedTuple):
    make: Callable[[], nn.Module]
    shapes: list[tuple[int, ...]]
    """Of its arguments."""
    change: Callable[[nn.Module], object] = fuse
    undo: Callable[[nn.Module], object] | None = unfuse
    tolerance: float = 1e-4
    """Of each result's norm."""
    refusals: tuple[tuple[str, str], ...] = ()
    """The uses that it must refuse, each with words of the message."""


def in_int8(module):
    return fuse(module, quantize="int8")


def int8(make, shapes, *, has_gradient=False):
    """Its floats are gone, so it cannot be changed in place or undone.

    Only code that multiplies by a stand-in weight has a gradient, for its input.
    """
    refusals = (
        ("backward", "no gradient"),
        ("write_a_column", "changed in place"),
        ("free_and_refill", "invalid python storage"),
    )
    return Subject(make, shapes, quantize, None, 0.05, refusals[1:] if has_gradient else refusals)


SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "pad_token_id": 0}
T5 = transformers.T5Config(d_model=8, d_ff=12, feed_forward_proj="gated-gelu")
WAV2VEC2 = transformers.Wav2Vec2Config(conv_dim=[8] * 7)
WIDE = transformers.Wav2Vec2Config(conv_dim=[128] * 7, conv_kernel=[4] * 7)
ROWS, STEP, IMAGES = [(3, 2, 8)], [(3, 8)], [(2, 8, 3, 4)]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = BertLayer(transformers.BertConfig(**SIZES, attn_implementation="eager"))

    def forward(self, x):
        return self.layer(x, torch.tensor([0.0, -1e9]).expand(3, 1, 2, 2))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(9, 16)
        self.rows.weight.data = torch.tensor([3.0, 0.0] * 8) * torch.randn(9, 16).sign()

    def forward(self, x):
        return self.rows((x[..., 0].abs() * 4).long().clamp(max=8)) * x[..., 1:2]


SUBJECTS = {
    "layer_norm": Subject(lambda: nn.LayerNorm(8), ROWS),
    "rms_norm": Subject(lambda: nn.RMSNorm(8), ROWS),
    "custom_rms_norm": Subject(lambda: GemmaRMSNorm(8), ROWS),
    "group_norm": Subject(lambda: nn.GroupNorm(2, 8), IMAGES),
    "instance_norm": Subject(lambda: nn.InstanceNorm2d(8, affine=True), IMAGES),
    "gated_mlp": Subject(lambda: LlamaMLP(transformers.LlamaConfig(**SIZES)), ROWS),
    "joined_gated_mlp": Subject(lambda: Phi3MLP(transformers.Phi3Config(**SIZES)), ROWS),
    "t5_gated_mlp": Subject(lambda: T5DenseGatedActDense(T5), ROWS),
    "geglu": Subject(lambda: GEGLU(8, 6), ROWS),
    "residual_layer_norm": Subject(
        lambda: BertSelfOutput(transformers.BertConfig(**SIZES)), ROWS * 2
    ),
    "conv_group_norm": Subject(lambda: Wav2Vec2GroupNormConvLayer(WAV2VEC2), [(2, 1, 60)]),
    "resnet_block": Subject(
        lambda: ResnetBlock2D(in_channels=8, groups=2, temb_channels=4), [*IMAGES, (2, 4)]
    ),
    "transformer_layer": Subject(
        lambda: BertLayer(transformers.BertConfig(**SIZES, attn_implementation="eager")),
        ROWS,
        partial(fuse, skip_padding=True),
    ),
    "scope": Subject(Encoder, ROWS, partial(fuse, skip_padding=None)),
    "lstm": Subject(lambda: nn.LSTM(8, 6, 2, batch_first=True), ROWS),
    "gru": Subject(lambda: nn.GRU(8, 6, bidirectional=True), ROWS),
    "lstm_cell": Subject(lambda: nn.LSTMCell(8, 6), STEP),
    "gru_cell": Subject(lambda: nn.GRUCell(8, 6), [(3, 8), (3, 6)]),
    "lstm in int8": Subject(lambda: nn.LSTM(8, 6), ROWS, in_int8, tolerance=0.05),
    "converted_lstm": Subject(lambda: quantized(nn.LSTM(8, 6)), ROWS, tolerance=0.1),
    "converted_gru": Subject(lambda: quantized(nn.GRU(8, 6)), ROWS, tolerance=0.1),
    "converted_lstm_cell": Subject(lambda: quantized(nn.LSTMCell(8, 6)), STEP, tolerance=0.1),
    "converted_gru_cell": Subject(lambda: quantized(nn.GRUCell(8, 6)), STEP, tolerance=0.1),
    "int8_linear": int8(lambda: nn.Linear(8, 6), ROWS),
    "int8_conv1d": int8(lambda: Conv1D(6, 8), [(3, 8)]),
    "int8_convolution": int8(lambda: nn.Conv1d(64, 256, 4), [(2, 64, 5)]),
    "conv_activation": int8(lambda: Wav2Vec2NoLayerNormConvLayer(WIDE, 1), [(2, 128, 7)]),
    "int8_table": int8(Table, ROWS, has_gradient=True),
    "int8_block": int8(lambda: LlamaMLP(transformers.LlamaConfig(**SIZES)), ROWS),
    "int8_multihead_attention": int8(
        lambda: nn.MultiheadAttention(8, 2), ROWS * 3, has_gradient=True
    ),
    "int8_lstm": int8(lambda: nn.LSTM(8, 6, 2, batch_first=True, proj_size=4), ROWS),
    "int8_gru": int8(lambda: nn.GRU(8, 6, bidirectional=True), ROWS),
    "int8_lstm_cell": int8(lambda: nn.LSTMCell(8, 6), STEP),
    "int8_gru_cell": int8(lambda: nn.GRUCell(8, 6, bias=False), [(3, 8), (3, 6)]),
}

USES = {}
"""Each takes a module and its arguments, and returns tensors."""
CHANGES = []
"""The uses that change the module, and leave it fit for the others."""


def use(function):
    USES[function.__name__] = function
    return function


def change(function):
    CHANGES.append(function)
    return use(function)


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, first, second):
        return self.inner(first) if second is None else self.inner(first, second)


def others(inputs):
    """A tracer that took a result for a constant gets these wrong."""
    return [0.5 - x for x in inputs]


def first_weight(module):
    """Its owner and its name."""
    for owner in module.modules():
        for name, _ in owner.named_parameters(recurse=False):
            if name.startswith("weight"):
                return owner, name
    raise LookupError("no weight is left")


@use
def jit_trace(module, inputs):
    return torch.jit._trace.trace(module, inputs, check_trace=False)(*others(inputs))


@use
def fx_trace(module, inputs):
    return fx.symbolic_trace(module)(*others(inputs))


@use
def fx_trace_of_a_parent(module, inputs):
    fixed, rest = ({"second": None}, [None]) if len(inputs) == 1 else (None, [])
    return fx.symbolic_trace(Holder(module), fixed)(*others(inputs), *rest)


@use
def export(module, inputs):
    return torch.export.export(module, inputs).module()(*others(inputs))


@use
def compile_(module, inputs):
    torch.compiler.reset()
    return torch.compile(module, backend="eager")(*inputs)


@use
def dispatch_mode(module, inputs):
    with FlopCounterMode(display=False) as counter:
        return module(*inputs), torch.tensor(float(counter.get_total_flops()))


@use
def vmap(module, inputs):
    return torch.vmap(module)(*(torch.stack([x, 2 * x]) for x in inputs))


@use
def functional_call(module, inputs):
    module(*inputs)
    halves = {name: weight / 2 for name, weight in module.named_parameters()}
    return torch.func.functional_call(module, halves, inputs), module(*inputs)


@use
def autocast(module, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return module(*inputs)


@use
def backward(module, inputs):
    with torch.enable_grad():
        wanted = [x.clone().requires_grad_() for x in inputs]
        y = pytree.tree_leaves(module(*wanted))[0]
        return torch.autograd.grad(y.sin().sum(), wanted)


@use
def other_strides(module, inputs):
    """The results have the stock strides, and are views only where the stock ones are."""
    turned = [x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs]
    results = pytree.tree_leaves([module(*inputs), module(*turned)])
    return results, [
        [s for s, n in zip(y.stride(), y.shape, strict=True) if n > 1] for y in results
    ]


@use
def detach_in_place(module, inputs):
    return [y.detach_() for y in pytree.tree_leaves(module(*inputs))]


@use
def copy_(module, inputs):
    return copy.copy(module)(*inputs), copy.deepcopy(module)(*inputs)


@use
def save(module, inputs):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)(*inputs)


@use
def offload(module, inputs):
    """As Accelerate does: the weights come just before each call."""
    state = copy.deepcopy(module.state_dict())
    module(*inputs)
    module.to("meta")
    module.register_forward_pre_hook(lambda m, _: m.load_state_dict(state, assign=True) and None)
    return module(*inputs)


@change
def free_and_refill(module, inputs):
    """As FSDP does: the storage shrinks to nothing, and grows again."""
    module(*inputs)
    weight = getattr(*first_weight(module))
    values, storage = weight.flip(0), weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    weight.data.copy_(values)
    return module(*inputs)


def halve_the_result(_module, _inputs, result):
    return pytree.tree_map(lambda y: y / 2, result)


@change
def hook(module, inputs):
    for each in module.modules():
        if not isinstance(each, parametrize.ParametrizationList):
            each.register_forward_hook(halve_the_result)
    return module(*inputs)


@change
def wrap_forward(module, inputs):
    """As Accelerate and profilers do."""
    inner = module.forward
    module.forward = lambda *arguments: inner(*others(arguments))
    return module(*inputs)


@change
def write_a_column(module, inputs):
    module(*inputs)
    getattr(*first_weight(module)).data[..., 3] += 1
    return module(*inputs)


@change
def prune_(module, inputs):
    module(*inputs)
    prune.l1_unstructured(*first_weight(module), 0.5)
    return module(*inputs)


@change
def parametrize_(module, inputs):
    module(*inputs)
    parametrize.register_parametrization(*first_weight(module), nn.Tanh())
    return module(*inputs)


def assert_alike(found, expected, tolerance):
    (ours, structure), (theirs, other) = map(pytree.tree_flatten, (found, expected))
    assert structure == other
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(b, torch.Tensor):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            bound = max(tolerance, 4 * torch.finfo(b.dtype).eps)
            assert (a.double() - b.double()).norm() <= bound * b.double().norm()
        else:
            assert a == b


def twins(subject):
    stock = randomized(subject.make())
    ours, inputs = copy.deepcopy(stock), tuple(torch.randn(shape) for shape in subject.shapes)
    subject.change(ours)
    before = _core.calls_so_far()
    assert_alike(ours(*inputs), stock(*inputs), subject.tolerance)
    assert _core.calls_so_far() > before
    return stock, ours, inputs


def test_every_kind_of_module_is_a_subject():
    # Experts take indices, and test_torch_experts.py has their uses.
    assert set(_stored._MIXINS) - {"int8_experts"} <= set(SUBJECTS)


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("kind", SUBJECTS)
def test_it_does_what_the_stock_module_does(kind, name):
    subject = SUBJECTS[kind]
    stock, ours, inputs = twins(subject)
    if words := dict(subject.refusals).get(name):
        with pytest.raises(Exception, match=words):
            USES[name](ours, inputs)
        return
    try:
        expected = USES[name](stock, inputs)
    except Exception as error:
        pytest.skip(f"nor can the stock module: {type(error).__name__}")
    assert_alike(USES[name](ours, inputs), expected, subject.tolerance)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [kind for kind, subject in SUBJECTS.items() if subject.undo])
def test_after_any_changes_it_can_be_made_stock_again(kind, seed):
    subject = SUBJECTS[kind]
    torch.manual_seed(seed)
    stock, ours, inputs = twins(subject)
    for function in random.Random(f"{kind}{seed}").sample(CHANGES, 4):
        try:
            expected = function(stock, inputs)
        except LookupError:
            continue
        assert_alike(function(ours, inputs), expected, subject.tolerance)
    subject.undo(ours)
    before = _core.calls_so_far()
    assert_close(ours(*inputs), stock(*inputs), rtol=0, atol=0)
    assert _core.calls_so_far() == before
