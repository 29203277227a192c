"""What the Python functions refuse."""

import inspect

import mindspore
import numpy as np
import pytest
from mindspore import ops

import onepass
import onepass.mindspore as fused
from tensors import array, normal

X = normal((2, 6))
ROW = normal(6)
QUANTIZE = fused.add_rms_norm_dynamic_quant

REFUSED = [
    (fused.group_norm, (X, 4), {}, ValueError, "num_groups must divide the 6 channels"),
    (fused.group_norm, (X, 2), {"activation": "tanh"}, ValueError, "activation must be one of"),
    (fused.layer_norm, (X,), {"epsilon": -1.0}, ValueError, "layer_norm: epsilon"),
    (fused.layer_norm, (X,), {"axis": 1.0}, TypeError, "axis must be an integer"),
    (fused.layer_norm, (X, 2.0), {}, TypeError, "gamma must be a MindSpore tensor"),
    (fused.layer_norm, (None, X), {}, TypeError, "x must be a MindSpore tensor"),
    (fused.layer_norm, (normal(6, "float64"),), {}, TypeError, "float64"),
    (fused.bias_gate_gelu, (normal(6, "int32"),), {}, TypeError, "int32"),
    (fused.bias_gate_gelu, (normal(5),), {}, ValueError, "even"),
    (QUANTIZE, (X, X, None), {}, TypeError, "gamma"),
    (QUANTIZE, (X, X, ROW), {"smooth_scale2": ROW}, ValueError, "smooth_scale2"),
]


@pytest.mark.parametrize(("function", "args", "options", "error", "message"), REFUSED)
def test_bad_arguments(in_mode, function, args, options, error, message):
    def call():
        return function(*args, **options)

    with pytest.raises(error, match=message):
        in_mode(call)()


def test_a_numpy_array_is_refused():
    with pytest.raises(TypeError, match="bias must be a MindSpore tensor"):
        fused.bias_gate_gelu(normal((2, 6)), np.ones(6, np.float32))


def test_a_variable_option_is_refused_in_a_graph():
    @mindspore.jit
    def run(x, flag):
        return fused.layer_norm(x, return_stats=flag)

    with pytest.raises(TypeError, match="must be constant"):
        run(normal((2, 6)), mindspore.mutable(True))


@pytest.mark.parametrize("declared", [[2, None], None])
def test_a_dynamic_shape_is_refused(declared):
    class Network(mindspore.nn.Cell):
        @mindspore.jit
        def construct(self, x):
            return fused.group_norm(x, 4)

    network = Network()
    network.set_inputs(mindspore.Tensor(shape=declared, dtype=mindspore.float32))
    with pytest.raises(ValueError, match="x must not have a dynamic shape"):
        network(normal((2, 8)))


def test_another_device_is_refused(monkeypatch):
    x = normal((2, 6))
    monkeypatch.setattr(mindspore, "get_context", lambda key: "Ascend")
    with pytest.raises(ValueError, match="device must be CPU, got Ascend"):
        fused.layer_norm(x, epsilon=0.125)


def layer_loss(x):
    return fused.layer_norm(x).sum()


def variance_loss(x):
    return fused.group_norm(x, 2, return_stats=True)[2].sum()


def gate_loss(x):
    return fused.bias_gate_gelu(x).sum()


def quantizer_loss(x):
    return fused.add_rms_norm_dynamic_quant(x, x, ROW)[2].sum()


@pytest.mark.parametrize("loss", [layer_loss, variance_loss, gate_loss, quantizer_loss])
def test_a_gradient_is_refused(in_mode, loss):
    with pytest.raises(RuntimeError, match="bprop"):
        array(mindspore.grad(in_mode(loss))(normal((2, 6))))


def test_a_stopped_gradient_is_not_asked_for(in_mode):
    def loss(x):
        return (x * ops.stop_gradient(fused.layer_norm(x))).sum()

    x = normal((2, 6))
    gradient = mindspore.grad(in_mode(loss))(x)
    np.testing.assert_array_equal(array(gradient), onepass.layer_norm(array(x)))


@pytest.mark.parametrize("name", sorted(set(fused.__all__) - {"library_path"}))
def test_signatures_are_the_plain_ones_without_out(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(one.name, one.kind, one.default) for one in found if one.name != "out"]

    assert parameters(fused) == parameters(onepass)
