"""The public functions. MindSpore's graph compiler parses this file, so it keeps to its syntax."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from onepass._quantizers import AddRmsNormDynamicQuantResult
from onepass._typing import DTypeLike
from onepass.mindspore._kernels import prepare

# In a graph this runs once, at compile time, and sees None for each size that is dynamic.
_prepare = ops.constexpr(prepare, check=False)


class _InGraph(ops.PrimitiveWithInfer):  # type: ignore[misc]
    """True where the graph compiler evaluates it, and False where Python calls it."""

    def __init__(self) -> None:
        super().__init__("OnepassInGraph")
        self.set_const_prim(True)

    def __infer__(self) -> dict[str, Any]:
        return {"dtype": None, "shape": None, "value": True}

    def __call__(self) -> bool:
        return False


_in_graph = _InGraph()
_OFF = Tensor(np.empty(0, np.float32))


def _run(operator: str, inputs: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """Returns all of an operator's results, with None for those that are off."""
    if not ops.isconstant(options):
        raise TypeError(f"{operator}: in a graph, every argument but the tensors must be constant")
    given: tuple[Any, ...] = ()
    types: tuple[Any, ...] = ()
    for value in inputs:
        if isinstance(value, Tensor):
            given += (value,)
            types += ((value.shape, value.dtype),)
        else:
            types += (value is None,)
    kernel, numbers, positions = _prepare(operator, types, options)
    outputs = kernel(*given, numbers)
    if not isinstance(outputs, tuple):
        outputs = (outputs,)
    results: tuple[Any, ...] = ()
    for position in positions:
        results += (None if position is None else outputs[position],)
    return results


def layer_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    axis: int = -1,
    return_stats: bool = False,
    gamma_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> Any:
    """`onepass.layer_norm` on MindSpore tensors. Returns y, or `(y, mean, variance)`."""
    options = (epsilon, axis, return_stats, gamma_offset, dtype)
    results = _run("layer_norm", (x, gamma, beta), options)
    return results if return_stats else results[0]


def group_norm(
    x: Tensor,
    num_groups: int,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: str | None = None,
    return_stats: bool = False,
) -> Any:
    """`onepass.group_norm` on MindSpore tensors. Returns y, or `(y, mean, variance)`."""
    options = (num_groups, epsilon, gamma_offset, activation, return_stats)
    results = _run("group_norm", (x, gamma, beta, bias), options)
    return results if return_stats else results[0]


def bias_gate_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    """`onepass.bias_gate_gelu` on MindSpore tensors."""
    return _run("bias_gate_gelu", (x, bias), ())[0]


def add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor | None,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    gamma_offset: float = 0.0,
    output_mask: Sequence[bool] | None = None,
    dst_type: str | int = "int8",
    min_scale: float = 0.0,
    rotate: bool = False,
) -> Any:
    """`onepass.add_rms_norm_dynamic_quant` on MindSpore tensors.

    Returns `(y1, y2, y3, y4, x, scale1, scale2)`. In PyNative mode that is a named tuple, with
    None for outputs that are off. In a graph it is a plain tuple, with empty tensors for them.
    """
    inputs = (x1, x2, gamma, smooth_scale1, smooth_scale2, beta)
    options = (epsilon, gamma_offset, output_mask, dst_type, min_scale, rotate)
    results = _run("add_rms_norm_dynamic_quant", inputs, options)
    # A graph hands a named tuple, or a None that it returns, to the Python interpreter. MindSpore
    # then fails on the graph's custom operators.
    if _in_graph():
        tensors: tuple[Any, ...] = ()
        for result in results:
            tensors += (_OFF if result is None else result,)
        return tensors
    return AddRmsNormDynamicQuantResult(*results)
