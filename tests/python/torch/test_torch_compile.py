"""The torch.compile back end. Most tests run its rewritten graph without inductor."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from transformers.activations import ACT2FN

import onepass.torch
from onepass.torch import _backend
from onepass.torch._backend import rewrite
from torch_helpers import kernel_calls

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(rewrite, "FEWEST_ELEMENTS", dict.fromkeys(rewrite.FEWEST_ELEMENTS, 0))


def fused(function, *shapes, dtype=torch.float32, tolerance=1e-5, dynamic=False):
    """Returns the operators put in, having compared the results."""
    operators = []

    def backend(module, _):
        operators.extend(rewrite.fuse_graph(module))
        return module

    inputs = [torch.randn(s).to(dtype) if isinstance(s, tuple) else s for s in shapes]
    copies = [x.clone() for x in inputs]
    expected = function(*copies)
    found = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*inputs)
    pairs = zip(*(r if isinstance(r, tuple) else (r,) for r in (found, expected)), strict=True)
    for a, b in pairs:
        assert_close(
            a, b, rtol=tolerance, atol=1 if a.dtype == torch.int8 else tolerance, check_stride=True
        )
    assert_close(inputs, copies, rtol=0, atol=0)
    return operators


def rms(x, epsilon=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon)).to(x.dtype)


def layer(x, keepdim=True):
    d = x - x.mean(-1, keepdim=keepdim)
    return d / torch.sqrt((d * d).mean(-1, keepdim=keepdim) + 1e-5)


def quantize(v, floor=None):
    s = v.abs().amax(-1, keepdim=True) / 127
    s = s if floor is None else s.clamp(min=floor)
    return (v / s).round().clamp(-128, 127).to(torch.int8), s


ROWS, VECTOR = (2, 3, 8), (8,)


@pytest.mark.parametrize("dynamic", [False, True])
def test_add_and_norm(dynamic):
    gamma, beta = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))

    def function(a, b):
        x = a + b + beta
        return functional.layer_norm(x, (8,), gamma, beta), x

    assert fused(function, ROWS, ROWS, dynamic=dynamic) == ["add_layer_norm"]


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda a, b, g: layer(a + b), "add_layer_norm"),
        (lambda a, b, g: g + layer(b + a) * g, "add_layer_norm"),
        (lambda a, b, g: rms(a + b), "add_rms_norm"),
        (lambda a, b, g: g * rms(a + g + b, 1e-3), "add_rms_norm"),
        (lambda a, b, g: rms(a + b, 1e-12) * (1.0 + g), "add_rms_norm"),
        (lambda a, b, g: functional.rms_norm(a.add(b), (8,), g), "add_rms_norm"),
        (lambda a, b, g: functional.silu(a) * b, "gated_activation"),
        (lambda a, b, g: (b + g) * functional.gelu(a + g), "gated_activation"),
        (lambda a, b, g: a * a.sigmoid() * b, "gated_activation"),
        (
            lambda a, b, g: 0.5 * a * (1 + torch.tanh(0.7978845608 * (a + 0.044715 * a**3))) * b,
            "gated_activation",
        ),
        (lambda a, b, g: functional.gelu((x := a + g)[..., 4:]) * x[..., :4], "gated_activation"),
        (
            lambda a, b, g: functional.silu((x := (a + g).chunk(2, dim=-1))[0]) * x[1],
            "gated_activation",
        ),
        (lambda a, b, g: functional.silu(functional.group_norm(a, 3), inplace=True), "group_norm"),
    ],
)
def test_patterns(function, operator):
    assert fused(function, ROWS, ROWS, VECTOR) == [operator]


def test_each_epsilon_is_its_own():
    def function(a, b):
        return tuple(rms(a + b, epsilon) for epsilon in (1e-12, 1e-6, 1e-3))

    small = [1e-3 * torch.randn(ROWS) for _ in range(2)]
    assert fused(function, *small) == ["add_rms_norm"] * 3


def test_mixed_types():
    def function(a, b, g):
        return (rms(x := a + b) * g).to(a.dtype), x

    arguments = ROWS, ROWS, torch.randn(8)
    assert fused(function, *arguments, dtype=torch.bfloat16, tolerance=0.03) == ["add_rms_norm"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_and_two_quantization_branches(dtype):
    def one(a, b, g, *_):
        return quantize((rms(a + b) * g).float())

    def two(a, b, g, s1, s2):
        y = (rms(x := a + b) * g).float()
        return *quantize(y * s1), *quantize(s2 * y), y, x

    def floored(a, *_):
        return quantize(rms(a).float(), floor=0.5)

    for function in (one, two, floored):
        operators = fused(function, ROWS, ROWS, VECTOR, VECTOR, VECTOR, dtype=dtype, tolerance=4e-3)
        assert operators == ["add_rms_norm_dynamic_quant"]


def changed_on_the_way(a, b):
    x = a + b
    mean_square = x.pow(2).mean(-1, keepdim=True)
    x.view(-1).mul_(2)
    return x * torch.rsqrt(mean_square + 1e-6)


def changed_after_a_cast(a, b):
    narrow = a.bfloat16()
    gate = narrow.float()
    gate.clamp_(max=0.5)
    return (functional.silu(gate) * b).bfloat16()


def changed_gamma(a, b):
    gamma = 1 + a[0]
    gamma.mul_(2)
    return rms(a + b) * gamma


def bias_added_in_place(a, b):
    both = a @ b
    both += b[0]
    gate, up = both.chunk(2, -1)
    return functional.gelu(gate) * up


def offset_added_in_place(a, b):
    gamma = a[0] @ b
    gamma += 1
    return rms(a + b) * gamma


@pytest.mark.parametrize(
    ("function", "operators"),
    [
        (changed_after_a_cast, []),
        (changed_gamma, ["add_rms_norm"]),
        (bias_added_in_place, ["gated_activation"]),
        (offset_added_in_place, ["add_rms_norm"]),
        (lambda a, b: layer(x := a[:1] + b[:1]) + x, ["add_layer_norm"]),
    ],
)
def test_no_write_is_lost_or_made_twice(function, operators):
    assert fused(function, (8, 8), (8, 8)) == operators


def added_in_place(a, b):
    a += b
    return rms(a)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: layer(a + b, keepdim=False),
        lambda a, b: (x := a + b) * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
        lambda a, b: (x := a + b) * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
        lambda a, b: rms(torch.add(a, b, alpha=2)),
        lambda a, b: rms(a + b[:1]),
        lambda a, b: rms(a.T + b.T),
        lambda a, b: functional.layer_norm((a + b).double(), (8,)),
        lambda a, b: functional.silu(a).clamp(max=50) * b,
        lambda a, b: ((y := functional.silu(a)) * b, y),
        changed_on_the_way,
        added_in_place,
    ],
)
def test_look_alikes_are_left_alone(function):
    assert fused(function, (8, 8), (8, 8)) == []


def test_a_broadcast_is_not_taken_for_gamma():
    assert fused(lambda a, b, g: rms(a + b) * g, (1, 1), (1, 1), (2,)) == ["add_rms_norm"]


@pytest.mark.parametrize("operator", ["add_layer_norm", "group_norm"])
def test_training_uses_the_backward_kernels(operator):
    def block(x, gamma):
        if operator == "group_norm":
            return functional.silu(functional.group_norm(x, 2, gamma))
        return functional.layer_norm(x + x.flip(0), (8,), gamma)

    arguments = [torch.randn(shape, requires_grad=True) for shape in ((3, 8, 8), (8,))]
    with torch.enable_grad(), kernel_calls() as calls:
        found, expected = (
            torch.autograd.grad(function(*arguments).sin().sum(), arguments)
            for function in (torch.compile(block, backend="onepass"), block)
        )
    assert any(name.endswith("norm_backward") for name in calls)
    assert_close(found, expected)


def test_small_calls_are_declined(monkeypatch):
    monkeypatch.undo()
    assert fused(lambda a, b: rms(a + b), ROWS, ROWS) == []
    assert fused(lambda a, b: rms(a + b), (2048, 1024), (2048, 1024)) == ["add_rms_norm"]


def test_through_inductor():
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 8, 3))
    x = torch.randn(2, 8, 12, 12)
    expected = model.eval()(x)
    onepass.torch.fuse(model)
    compiled = torch.compile(model, backend="onepass", fullgraph=True)
    compiled(x)
    with torch.profiler.profile() as profile:
        assert_close(compiled(x), expected, rtol=1e-4, atol=1e-4)
    assert "_onepass_lean::group_norm" in {event.name for event in profile.events()}


def calls(graph):
    return [
        str(n.target)
        for n in graph.nodes
        if n.op == "call_function" and "getitem" not in str(n.target)
    ]


def test_a_fused_lstm_is_one_node_with_dynamic_batch_and_time(request):
    if torch.__version__ < "2.16":  # Its compiler otherwise breaks its graph at any LSTM.
        (patch := torch._dynamo.config.patch(allow_rnn=True)).__enter__()
        request.addfinalizer(lambda: patch.__exit__(None, None, None))
    model, graphs = nn.Sequential(nn.LSTM(4, 6, 2, bidirectional=True)).eval(), []
    onepass.torch.fuse(model)
    sizes = ({0: torch.export.Dim("time"), 1: torch.export.Dim("batch")},)
    with torch.enable_grad():
        program = torch.export.export(model, (torch.randn(5, 3, 4),), dynamic_shapes=sizes)

    def backend(module, inputs):
        graphs.append(module.graph)
        return _backend.backend(module, inputs)

    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    for shape in ((5, 3, 4), (9, 2, 4)):
        x = torch.randn(shape)
        assert_close([compiled(x), program.module()(x)], [model(x)] * 2, rtol=0, atol=0)
    assert [calls(graph) for graph in (program.graph, *graphs)] == [["onepass.lstm.default"]] * 2


def test_a_compiled_lstm_trains_and_takes_packed_sequences():
    model, x = onepass.torch.nn.LSTM(4, 6), torch.randn(5, 3, 4)
    packed = nn.utils.rnn.pack_padded_sequence(x, [5, 2, 1])
    compiled = torch.compile(lambda given: model(given), backend="aot_eager")
    assert_close(compiled(packed), model(packed), rtol=0, atol=0)
    with torch.enable_grad():
        compiled(x)[0].sum().backward()
    assert model.weight_hh_l0.grad.any()


@pytest.mark.parametrize(
    "name",
    [
        "gelu", "gelu_new", "gelu_fast", "gelu_python", "gelu_accurate", "gelu_pytorch_tanh",
        "silu", "relu", "sigmoid", "quick_gelu",
    ],
)  # fmt: skip
def test_the_activations_of_transformers_make_gates(name):
    activation = ACT2FN[name]
    assert fused(lambda a, b: activation(a) * b, ROWS, ROWS) == ["gated_activation"]


@pytest.mark.parametrize(
    "activation",
    [
        lambda a: a.clamp(min=1e-8),
        lambda a: a.relu() + 1e-20,
        lambda a: a.sigmoid().clamp(min=1e-9),
        lambda a: functional.gelu(a).clamp(max=1e35),
    ],
)
def test_a_gate_keeps_its_floor_or_cap(activation):
    assert fused(lambda a, b: activation(a) * b, ROWS, ROWS, tolerance=0) == []
