"""The backward kernels, against float64."""

import copy
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import onepass
import onepass.torch
from tiny_models import DECODER
from torch_helpers import kernel_calls, randomized

ACTIVATIONS = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


def gradients(function, arguments, dtype):
    """For fixed incoming gradients, which are values of `dtype` and must not change."""
    results = pytree.tree_leaves(function(*arguments))
    generator = torch.Generator().manual_seed(1)
    incoming = [torch.randn(y.shape, generator=generator).to(dtype).to(y.dtype) for y in results]
    kept = [each.clone() for each in incoming]
    parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
    found = torch.autograd.grad(results, [*arguments, *parameters], incoming)
    assert all(map(torch.equal, incoming, kept))
    return found


def check(kernel, ours, exact, arguments, dtype="float32", slack=1e-5):
    """The bound of docs/numerics.md, and the same bits at any number of threads."""
    dtype = getattr(torch, dtype)
    arguments = [each.to(dtype).requires_grad_() for each in arguments]
    onepass.set_num_threads(1)
    with kernel_calls() as calls:
        found = gradients(ours, arguments, dtype)
    assert kernel in calls
    right = gradients(exact, [each.detach().double().requires_grad_() for each in arguments], dtype)
    for a, b in zip(found, right, strict=True):
        assert a.dtype == dtype
        assert ((a - b).abs() <= torch.finfo(dtype).eps * b.abs() + slack * b.abs().max()).all()
    onepass.set_num_threads(3)
    assert all(map(torch.equal, gradients(ours, arguments, dtype), found))


def rms(x, gamma=1.0):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gamma


def layer(x, gamma=1.0, beta=0.0):
    return functional.layer_norm(x, x.shape[-1:]) * gamma + beta


@pytest.mark.parametrize("shape", [(3, 5), (2, 70, 131), (4500, 33), (9, 2500)])
def test_row_norms(shape, target, dtype):
    x, row = partial(torch.randn, shape), partial(torch.randn, shape[-1])
    run = partial(check, "norm_backward", dtype=dtype)
    run(onepass.layer_norm, layer, [x() + 3, row(), row()])
    run(partial(onepass.rms_norm, gamma_offset=1), lambda x, g: rms(x, g + 1), [x(), row()])
    run(
        lambda a, b, g, c, d: onepass.add_layer_norm(a, b, g, c, bias=d),
        lambda a, b, g, c, d: (layer(a + b + d, g, c), a + b + d),
        [x(), x(), row(), row(), row()],
    )
    run(partial(onepass.add_rms_norm, return_sum=False), lambda a, b: rms(a + b), [x(), x()])


def test_awkward_rows_and_strides(target):
    for x in (torch.randn(4, 300) + 1e6, torch.randn(4, 300) * 1e25, torch.randn(300, 4).T):
        check("norm_backward", onepass.layer_norm, layer, [x, torch.randn(300)])
        check("norm_backward", onepass.rms_norm, rms, [x, torch.randn(300)])
    tiny = partial(functional.layer_norm, normalized_shape=(6, 9), eps=0)
    x = torch.randn(2, 9, 6).transpose(1, 2) * 1e-25
    check("norm_backward", partial(onepass.layer_norm, axis=1, epsilon=0), tiny, [x])


def test_a_gradient_without_strides_and_a_zero_in_gamma():
    x, gamma = torch.tensor([3.0, 4.0], requires_grad=True), nn.Parameter(torch.tensor([1.0, 0.0]))
    close = partial(torch.testing.assert_close, atol=1e-6, rtol=0)
    close(torch.autograd.grad(onepass.rms_norm(x).sum(), x)[0], torch.tensor([0.045255, -0.033941]))
    dx, dgamma = torch.autograd.grad(onepass.rms_norm(x, gamma).sum(), (x, gamma))
    close(dx, torch.tensor([0.181019, -0.135764]))
    close(dgamma, torch.tensor([0.848528, 1.131371]))


@pytest.mark.parametrize("name", list(ACTIVATIONS)[1:])
def test_gates(name, target, dtype):
    act, gate = ACTIVATIONS[name], partial(onepass.gated_activation, activation=name)
    extremes = torch.linspace(-30, 30, 150 * 77).reshape(150, 77)
    check(
        "gate_backward",
        lambda x, b, u, c: gate(x, b, up=u, up_bias=c),
        lambda x, b, u, c: act(x + b) * (u + c),
        [extremes, torch.randn(77), torch.randn(150, 77), torch.randn(77)],
        dtype,
    )
    halves = lambda x, b: act((x + b)[..., 9:]) * (x + b)[..., :9]  # noqa: E731
    arguments = [torch.randn(2, 3, 18), torch.randn(18)]
    check("gate_backward", partial(gate, gate="second"), halves, arguments, dtype)


@pytest.mark.parametrize("name", list(ACTIVATIONS)[:-1])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_group_norm(name, layout, target, dtype):
    def ours(x, gamma, beta, bias):
        return onepass.group_norm(x, 3, gamma, beta, bias=bias, activation=name)

    def exact(x, gamma, beta, bias):
        y = functional.group_norm(x + bias[..., None, None], 3) * gamma[:, None, None]
        return ACTIVATIONS[name](y + beta[..., None, None])

    for n, c, h, w in ((2, 6, 3, 5), (1, 9, 70, 61), (3, 75, 1, 2)):
        x = (torch.randn(n, c, h, w) + 2).contiguous(memory_format=layout)
        arguments = [x, torch.randn(c), torch.randn(n, c), torch.randn(n, c)]
        check("group_norm_backward", ours, exact, arguments, dtype)


class Recurrent(nn.Module):
    def __init__(self, layer, lengths):
        super().__init__()
        self.layer, self.lengths = layer, lengths

    def forward(self, x, *states):
        if self.lengths:
            x = pack_padded_sequence(x, self.lengths, enforce_sorted=False)
        y, final = self.layer(x, (states if len(states) == 2 else states[0]) if states else None)
        return y.data if isinstance(y, PackedSequence) else y, final


LAYERS = {
    "lstm": (lambda: nn.LSTM(20, 70, bidirectional=True), [(2, 70), (2, 70)]),
    "projected": (lambda: nn.LSTM(20, 33, 2, proj_size=9, bidirectional=True), [(4, 9), (4, 33)]),
    "plain": (lambda: nn.LSTM(20, 130, bias=False), []),
    "gru": (lambda: nn.GRU(20, 45, 2, bidirectional=True), [(4, 45)]),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("lengths", [None, [30, 1, 17, 30, 4]])
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers(name, lengths, target, dtype):
    make, states = LAYERS[name]
    ours = Recurrent(make(), lengths).to(getattr(torch, dtype))
    exact = copy.deepcopy(ours).double()
    onepass.torch.fuse(ours)
    arguments = [torch.randn(30, 5, 20), *(torch.randn(count, 5, width) for count, width in states)]
    # Between two layers, the results and their gradients are rounded to the type.
    slack = max(1e-5, torch.finfo(getattr(torch, dtype)).eps * (ours.layer.num_layers > 1))
    check("recurrent_backward", ours, exact, arguments, dtype, slack)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_cells(kind):
    class Steps(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = kind(7, 19)

        def forward(self, x):
            state = None
            for step in x:
                state = self.cell(step, state)
            return state

    ours = Steps()
    exact = copy.deepcopy(ours).double()
    onepass.torch.fuse(ours)
    check("recurrent_backward", ours, exact, [torch.randn(6, 3, 7)])
    check("recurrent_backward", ours, exact, [torch.randn(6, 7)])


def test_the_registered_layer_with_lengths():
    stock, lengths = nn.GRU(4, 6, bidirectional=True), torch.tensor([2, 0, 5])

    def ours(x, h0):
        return torch.ops.onepass.gru(
            x, stock._flat_weights, 1, True, True, False, None, lengths, h0
        )

    def exact(x, h0):
        wide, ys, hs = copy.deepcopy(stock).double(), [], []
        for row, length in enumerate(lengths.tolist()):
            y, h = wide(x[:length, row], h0[:, row]) if length else (x.new_zeros(0, 12), h0[:, row])
            ys.append(functional.pad(y, (0, 0, 0, 5 - length)))
            hs.append(h)
        return torch.stack(ys, 1), torch.stack(hs, 1)

    check("recurrent_backward", ours, exact, [torch.randn(5, 3, 4), torch.randn(2, 3, 6)])


def twins(make):
    stock = make()
    ours = copy.deepcopy(stock)
    onepass.torch.fuse(ours)
    return stock, ours


@pytest.mark.parametrize("use", ["dropout", "checkpoint", "twice", "batched", "func", "autocast"])
def test_what_training_does_to_a_layer(use):
    def results(module):
        torch.manual_seed(1)
        x = torch.randn(3, 6, 5, requires_grad=True)
        weights = list(module.parameters())
        run = lambda x: module(x)[0]  # noqa: E731
        if use == "func":
            return torch.func.grad(lambda x: run(x).square().sum())(x)
        with torch.autocast("cpu", enabled=use == "autocast"):
            y = checkpoint(run, x, use_reentrant=False) if use == "checkpoint" else run(x)
        if use == "batched":
            return torch.autograd.grad(y, weights, torch.randn(2, *y.shape), is_grads_batched=True)
        if use == "twice":
            (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(y.square().sum(), weights)

    stock, ours = twins(lambda: nn.GRU(5, 8, 2, batch_first=True, dropout=0.4 * (use != "func")))
    torch.testing.assert_close(results(ours), results(stock), atol=1e-5, rtol=1e-4)


def test_a_fused_optimizer_that_changes_one_weight_is_seen():
    losses = []
    for module in twins(lambda: nn.LSTM(5, 8)):
        optimizer = torch.optim.Adam(module.parameters(), 0.5, fused=True)
        for _ in range(3):
            losses.append(module(torch.ones(4, 5))[0].sum())
            losses[-1].backward()
            for weight in module.parameters():
                weight.grad.zero_()
            module.weight_ih_l0.grad[17, 0] = 1
            optimizer.step()
    assert losses[0] != losses[2]
    torch.testing.assert_close(losses[:3], losses[3:])


def test_a_fused_model_trains_on_the_kernels():
    config = transformers.LlamaConfig(**DECODER)
    stock, ours = twins(lambda: randomized(transformers.LlamaForCausalLM(config)).train())
    tokens = torch.randint(3, 99, (2, 7))
    with kernel_calls() as calls:
        for model in (stock, ours):
            model(tokens, labels=tokens).loss.backward()
    assert (calls.count("norm_backward"), calls.count("gate_backward")) == (5, 2)
    for a, b in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad)


def test_a_compiled_graph_keeps_the_backward_kernels():
    def block(x, gamma):
        return onepass.rms_norm(onepass.group_norm(x, 2, gamma, activation="silu"), gamma[:5])

    arguments = [torch.randn(shape, requires_grad=True) for shape in ((2, 6, 5), (6,))]
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    with kernel_calls() as calls:
        found = gradients(compiled, arguments, torch.float32)
    assert {"norm_backward", "group_norm_backward"} <= set(calls)
    torch.testing.assert_close(found, gradients(block, arguments, torch.float32))
