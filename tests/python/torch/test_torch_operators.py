"""The registered operators: their checks, gradients, and the plain calls that reach them."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import onepass
import onepass.torch
from helpers import assert_close

ops = torch.ops.onepass


def r(*shape, grad=True):
    return torch.randn(shape, requires_grad=grad)


def plain(*shape):
    return torch.randn(shape)


def quantized(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def flat_weights(module):
    return [weight.detach() for weight in module._flat_weights]


def channels_last(*shape):
    return plain(*shape).contiguous(memory_format=torch.channels_last).requires_grad_()


SAMPLES = {
    "layer_norm": lambda: (r(3, 4, 8), r(8), r(3, 1, 8)),
    "layer_norm_with_stats": lambda: (r(3, 4, 8), r(4, 8), None, 1e-3, 1, 1.0),
    "rms_norm": lambda: (r(3, 8), r(8), 1e-6, -1, 0.0, torch.bfloat16),
    "add_layer_norm": lambda: (r(3, 8), r(3, 8), r(8), r(8), r(8)),
    "add_layer_norm_without_sum": lambda: (r(3, 8), plain(3, 8)),
    "add_rms_norm": lambda: (r(3, 8), r(3, 8), r(8)),
    "add_rms_norm_without_sum": lambda: (r(3, 8), r(3, 8), None, r(8)),
    "group_norm": lambda: (channels_last(2, 6, 3, 5), 2, r(6), r(6), r(2, 6), 1e-5, 0.0, "silu"),
    "group_norm_with_stats": lambda: (r(2, 6, 5), 3),
    "gated_activation": lambda: (r(3, 8), r(8), "gelu", "second"),
    "bias_gate_gelu": lambda: (r(3, 8), r(8)),
    "add_rms_norm_dynamic_quant": lambda: (plain(3, 8), plain(3, 8), plain(8), plain(8)),
    "dynamic_quant": lambda: (plain(3, 8), None, "int4"),
    "add_layer_norm_dynamic_quant": lambda: (plain(3, 8), plain(3, 8), None, plain(8)),
    "activation_dynamic_quant": lambda: (plain(3, 8), plain(8), "silu", "first"),
    "dequantize": lambda: (quantized(3, 8), plain(3)),
    "to_layout": lambda: (plain(2, 3, 4, 5), "NC1HWC0"),
    "from_layout": lambda: (plain(2, 1, 4, 5, 8), "NC1HWC0", [2, 3, 4, 5]),
    "lstm": lambda: (plain(5, 3, 4), flat_weights(torch.nn.LSTM(4, 6, 2, proj_size=3)), 2),
    "gru": lambda: (
        *(plain(5, 3, 4), flat_weights(torch.nn.GRU(4, 6, bidirectional=True))),
        *(1, True, True, False, "int8", torch.tensor([5, 0, 2])),
    ),
    "dynamic_rnn_v2": lambda: (plain(5, 3, 4), plain(4, 24), plain(6, 24)),
    "attention": lambda: (
        plain(5, 8),
        plain(5, 4),
        plain(5, 6),
        torch.tensor([2, 3]),
        None,
        None,
        2,
        1,
    ),
    "real_tokens": lambda: (plain(2, 1, 5, 5) > 1, plain(1, 5) > 1),
    "rotary": lambda: (plain(2, 3, 8), plain(1, 3, 2), plain(1, 3, 2), None, None, 2),
    "int8_linear": lambda: (plain(3, 8), quantized(5, 8), plain(5), plain(8), plain(5)),
    "quantized_linear": lambda: (quantized(3, 8), plain(3), plain(5, 8), plain(5)),
}


def test_every_registered_operator_has_a_sample():
    names = torch._C._dispatch_get_all_op_names()
    assert {name[9:] for name in names if name.startswith("onepass::")} == set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name):
    results = torch.library.opcheck(getattr(ops, name).default, SAMPLES[name]())
    assert set(results.values()) == {"SUCCESS"}


def gated(x, bias):
    up, gate = (x + bias).chunk(2, -1)
    return functional.gelu(gate) * up


GRADIENTS = {
    "layer_norm": (
        [(3, 4, 8), (4, 8), (4, 8)],
        lambda x, g, b: onepass.layer_norm(x, g, b, axis=1, gamma_offset=1),
        lambda x, g, b: functional.layer_norm(x, (4, 8), g + 1, b),
    ),
    "statistics": (
        [(3, 8)],
        lambda x: torch.stack(onepass.layer_norm(x, return_stats=True)[1:]),
        lambda x: torch.stack([x.mean(-1), x.var(-1, correction=0)]),
    ),
    "one tensor twice": (
        [(3, 8), (8,)],
        lambda x, g: torch.stack(onepass.add_rms_norm(x, x, g, bias=g)),
        lambda x, g: torch.stack([functional.rms_norm(x + x + g, (8,), g, 1e-6), x + x + g]),
    ),
    "add_layer_norm": (
        [(3, 8), (3, 8), (8,), (8,)],
        lambda a, b, g, c: onepass.add_layer_norm(a, b, g, c, return_sum=False),
        lambda a, b, g, c: functional.layer_norm(a + b, (8,), g, c),
    ),
    "group_norm": (
        [(2, 6, 5), (6,), (6,), (2, 6)],
        lambda x, g, b, t: onepass.group_norm(x, 2, g, b, bias=t, activation="silu"),
        lambda x, g, b, t: functional.silu(functional.group_norm(x + t[..., None], 2, g, b)),
    ),
    "halves": (
        [(3, 8), (8,)],
        lambda x, b: onepass.gated_activation(x, b, activation="gelu", gate="second"),
        gated,
    ),
    "up": (
        [(3, 8), (3, 8), (8,)],
        lambda x, u, b: onepass.gated_activation(x, activation="silu", up=u, up_bias=b),
        lambda x, u, b: functional.silu(x) * (u + b),
    ),
    "bias_gate_gelu": (
        [(3, 8)],
        onepass.bias_gate_gelu,
        lambda x: functional.gelu(x[:, :4], approximate="tanh") * x[:, 4:],
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_first_and_second_gradients_match_float64(name):
    def gradients(function, arguments):
        y = function(*arguments)
        weights = torch.linspace(-1, 2, y.numel()).reshape(y.shape)
        first = torch.autograd.grad((y * weights).sum(), arguments, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), arguments[0])

    shapes, ours, theirs = GRADIENTS[name]
    arguments = [r(*shape) for shape in shapes]
    expected = gradients(theirs, [a.detach().double().requires_grad_() for a in arguments])
    for found, exact in zip(gradients(ours, arguments), expected, strict=True):
        torch.testing.assert_close(found.double(), exact, rtol=1e-3, atol=1e-4)


def test_an_incoming_gradient_with_stride_zero():
    x = torch.tensor([3.0, 4.0], requires_grad=True)
    onepass.rms_norm(x).sum().backward()
    assert_close(x.grad, [0.045255, -0.033941])


def test_a_zero_in_gamma():
    x, gamma = (torch.tensor(v, requires_grad=True) for v in ([3.0, 4.0], [1.0, 0.0]))
    onepass.rms_norm(x, gamma).sum().backward()
    assert_close(x.grad, [0.181019, -0.135764])
    assert_close(gamma.grad, [0.848528, 1.131371])


def test_sixteen_bit_gradients_have_their_tensors_types():
    x, gamma = plain(3, 8).bfloat16().requires_grad_(), r(8)
    onepass.layer_norm(x, gamma).square().sum().backward()
    assert (x.grad.dtype, gamma.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_recurrent_operators_gradient(kind):
    module, x = getattr(torch.nn, kind)(4, 6, 2, bidirectional=True), r(5, 3, 4)
    states = [r(4, 3, 6) for _ in range(2 if kind == "LSTM" else 1)]
    wanted = [x, *states, *module._flat_weights]
    ours = getattr(ops, kind.lower())(
        x, module._flat_weights, 2, True, True, False, None, None, *states
    )
    y, final = module(x, tuple(states) if kind == "LSTM" else states[0])
    # A loss that is not linear makes the gradient depend on each element of the kernel's results.
    found, expected = (
        torch.autograd.grad(sum(result.exp().sum() for result in results), wanted)
        for results in (ours, (y, *final) if kind == "LSTM" else (y, final))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_gradient_is_never_dropped():
    x = r(2, 8)
    for result in (
        onepass.dynamic_quant(x)[1],
        onepass.add_rms_norm_dynamic_quant(x, None, plain(8)).x,
        onepass.to_layout(x, "FRACTAL_NZ"),
        onepass.dynamic_rnn_v2(x[None], plain(8, 4), plain(1, 4), None, [1, 1]).y,
        ops.gru(x[None], flat_weights(torch.nn.GRU(8, 2)), quantize="int8")[0],
    ):
        with pytest.raises(RuntimeError, match="has no gradient"):
            result.sum().backward()
    with pytest.raises(ValueError, match="rms_norm: x requires a gradient"):
        onepass.rms_norm(x, out=plain(2, 8))
    with pytest.raises(ValueError, match="output y requires a gradient"):
        onepass.rms_norm(plain(2, 8), out=x)
    with pytest.raises(ValueError, match="LSTM: x requires a gradient"):
        onepass.LSTM(plain(4, 8), plain(4, 1))(x[None])
    for function in (onepass.rms_norm, ops.rms_norm):
        with (
            torch.autograd.forward_ad.dual_level(),
            pytest.raises(ValueError, match="forward-mode"),
        ):
            function(torch.autograd.forward_ad.make_dual(plain(2, 8), plain(2, 8)))


def test_plain_calls_are_seen_by_tracers():
    def function(x):
        result = onepass.add_rms_norm_dynamic_quant(x, x, x[0], dst_type=36)
        assert result.y2 is None
        return onepass.layer_norm(result.y3, dtype="float16") + result.scale1[:, None]

    x = plain(3, 8)
    for traced in (
        make_fx(function)(plain(3, 8)),
        make_fx(function, tracing_mode="symbolic")(plain(5, 8)),
        torch.compile(function, backend="aot_eager", fullgraph=True),
    ):
        assert torch.equal(traced(x), function(x))


def test_out_works_in_a_compiled_function():
    x, out = plain(3, 8), plain(3, 8)
    torch.compile(lambda: onepass.rms_norm(x * 2, out=out), backend="eager")()
    assert torch.equal(out, onepass.rms_norm(x * 2))


def test_plain_calls_and_those_with_a_backward_kernel_skip_the_dispatcher():
    with torch.profiler.profile() as profile:
        onepass.rms_norm(plain(3, 8))
        onepass.layer_norm(r(3, 8))
        onepass.dynamic_quant(r(3, 8))
    names = {event.name for event in profile.events()}
    assert {name for name in names if name.startswith("onepass")} == {"onepass::dynamic_quant"}


def test_a_numpy_parameter_beside_a_tensor_that_needs_a_gradient():
    x, gamma = torch.randn(3, 8, requires_grad=True), torch.randn(8)
    (expected,) = torch.autograd.grad(onepass.rms_norm(x, gamma).sum(), x)
    (actual,) = torch.autograd.grad(onepass.rms_norm(x, gamma.numpy()).sum(), x)
    assert torch.equal(actual, expected)
