"""ONNX Runtime as a peer: fully optimized, weights as initializers, buffers bound beforehand."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from onepass._reference import Values
from onepass.bench._peers import Call, Setting, as_arrays

_OPSETS = (23, 22)
"""The first that loads is timed. ONNX Runtime 1.23 cannot quantize in opset 23."""


def _onnx_type(array: Values) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(array.dtype))


def _in_memory_order(arrays: Mapping[str, Values]) -> dict[str, Values]:
    """Dense views, as ONNX has no strides."""
    return {
        name: array
        if array.flags.c_contiguous
        else array.transpose(np.argsort(array.strides)[::-1])
        for name, array in arrays.items()
    }


def _model(
    body: str,
    inputs: Mapping[str, Values],
    weights: Mapping[str, Values],
    outputs: Mapping[str, Values],
    *,
    widen: bool,
    opset: int,
) -> bytes:
    """With `widen`, the body runs in float32 between casts."""
    for name, array in (*inputs.items(), *outputs.items()):
        if widen and array.itemsize == 2:
            body = re.sub(rf"\b{name}\b", f"{name}_wide", body)
            if name in inputs:
                body = f"{name}_wide = Cast<to=1>({name}) {body}"
            else:
                body = f"{body} {name} = Cast<to={_onnx_type(array)}>({name}_wide)"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
        f" peer () => () {{ {body} }}"
    )
    for values, arrays in ((model.graph.input, inputs), (model.graph.output, outputs)):
        values.extend(
            onnx.helper.make_tensor_value_info(name, _onnx_type(array), array.shape)
            for name, array in _in_memory_order(arrays).items()
        )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(
            array.astype(np.float32) if widen and array.itemsize == 2 else array, name
        )
        for name, array in weights.items()
    )
    return bytes(model.SerializeToString())


def _bound_call(
    session: Any, inputs: Mapping[str, Values], outputs: Mapping[str, Values], results: list[Values]
) -> Call:
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in _in_memory_order(arrays).items():
            bind(name, "cpu", 0, _onnx_type(array), array.shape, array.ctypes.data)

    def call(_keep: object = inputs) -> list[Values]:
        session.run_with_iobinding(binding)
        return results

    return call


def forms(setting: Setting) -> Iterator[Call]:
    """Each graph that ONNX Runtime has kernels for, in the data's own type and in float32."""
    problem = setting.problem
    inputs = dict(zip(problem.inputs, as_arrays(setting.arguments), strict=False))
    outputs = {f"out{i}": np.empty_like(array) for i, array in enumerate(setting.outputs)}
    bound = outputs | {
        name: outputs[name].reshape(shape) for name, shape in problem.onnx_shapes.items()
    }
    weights = {**problem.weights, **problem.onnx_weights}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setting.threads
    options.log_severity_level = 4
    is_narrow = any(array.itemsize == 2 for array in inputs.values())
    for body in problem.onnx:
        for widen in (False, True)[: 1 + is_narrow]:
            for opset in _OPSETS:
                model = _model(body, inputs, weights, bound, widen=widen, opset=opset)
                try:
                    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
                except (errors.NotImplemented, errors.InvalidGraph, errors.Fail):
                    continue  # no kernel for this type, or not in this release
                yield _bound_call(session, inputs, bound, list(outputs.values()))
                break
