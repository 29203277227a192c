import importlib
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case import node as node_tests

import onepass.onnx

IS_OLDER_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)
"""1.23 lacks opset 25 and some nodes of 23, and its Attention differs from the reference's."""
OLDER_NAMES = {
    "batch_normalization": "batchnorm",
    "instance_normalization": "instancenorm",
    "if_": "if",
}
HEADER = '<ir_version: 10, opset_import: ["": {opset}, "ai.onepass": 1]>'


def node_cases(modules):
    """ONNX's own node tests. Importing a module registers them, also as expanded functions."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in modules:
            try:
                importlib.import_module(f"{node_tests.__name__}.{name}")
            except ModuleNotFoundError:
                importlib.import_module(f"{node_tests.__name__}.{OLDER_NAMES[name]}")
    return node_tests._NodeTestCases


def model_of(signature, body, opset=18, **constants):
    """From ONNX's text syntax. Python floats become float32 initializers, and integers int64."""
    model = onnx.parser.parse_model(f"{HEADER.format(opset=opset)} test {signature} {{ {body} }}")
    for name, value in constants.items():
        array = np.asarray(value)
        narrow = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(narrow, name))
    return model


def session(model, *, optimize=True, threads=0):
    options = onepass.onnx.session_options()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def random_inputs(model, seed=0, scale=1.0, **sizes):
    """A symbolic size is 3 unless it is given."""
    random, inputs = np.random.default_rng(seed), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [d.dim_value or sizes.get(d.dim_param, 3) for d in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        inputs[value.name] = np.asarray(scale * random.standard_normal(shape), dtype)
    return inputs


def assert_agree(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        slack = 1 if a.dtype == np.int8 else tolerance * np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a.astype(np.float64), b.astype(np.float64), rtol=0, atol=slack)


def fused_kinds(model, inputs=None, tolerance=1e-5, **options):
    """Fuses, compares with the unoptimized original, and returns the types of the new nodes."""
    before = model.SerializeToString()
    fused, report = onepass.onnx.fuse(model, **options)
    assert model.SerializeToString() == before
    assert [value.name for value in fused.graph.output] == [v.name for v in model.graph.output]
    inputs = random_inputs(model) | (inputs or {})
    expected = session(model, optimize=False).run(None, inputs)
    # ONNX Runtime's own optimizer takes some look-alikes for norms, so it gets only what is fused.
    assert_agree(session(fused, optimize=bool(report.fused)).run(None, inputs), expected, tolerance)
    return [entry.kind for entry in report.fused]


def relative_error(found, expected):
    assert found.shape == expected.shape
    exact = expected.astype(np.float64)
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)
