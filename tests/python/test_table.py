"""The written Python functions against the table of operators."""

import inspect
import typing

import numpy as np
import pytest

import onepass
from onepass import _core
from onepass._table import OPERATORS

each_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=list(OPERATORS))
TYPES = {"bool": bool, "int": int, "float": float, "str": str, "activation": str}


@each_operator
def test_a_function_has_the_tables_parameters(operator):
    assert operator.name in onepass.__all__
    written = inspect.signature(getattr(onepass, operator.name)).parameters
    names = [parameter.name for parameter in operator.parameters]
    assert list(written) == names + ["out"] * operator.takes_out
    for parameter in operator.parameters:
        default, annotation = written[parameter.name].default, written[parameter.name].annotation
        if default is inspect.Parameter.empty:
            assert parameter.required or type(None) in typing.get_args(annotation), parameter
        else:
            assert not parameter.required, parameter
            assert (type(default), default) == (type(parameter.default), parameter.default)
        if parameter.kind in TYPES:
            kind = TYPES[parameter.kind]
            assert annotation == (kind | None if parameter.nullable else kind), parameter


@each_operator
def test_a_function_passes_its_arguments_on_in_order(operator, monkeypatch):
    function, calls = getattr(onepass, operator.name), []
    results = (None,) * len(operator.outputs)
    monkeypatch.setattr(_core, operator.name, lambda *given: calls.append(given) or results)
    names = tuple(inspect.signature(function).parameters)
    returned = function(**{name: name for name in names})
    assert calls == [names]
    if hasattr(returned, "_fields"):
        assert returned._fields == tuple(output.name for output in operator.outputs)


def test_parameters_that_are_left_off_keep_their_defaults():
    x = np.arange(12, dtype=np.float32).reshape(3, 4) / 1000
    assert np.array_equal(_core.layer_norm(x, None), onepass.layer_norm(x))
    with pytest.raises(TypeError, match="rms_norm takes 2 to"):
        _core.rms_norm(x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"smooth_scale1": np.ones(4, "f"), "smooth_scale2": np.ones(4, "f")},
        {"output_mask": [False, True, True, False]},
        {"output_mask": [True, False, False, True]},
    ],
)
def test_the_table_knows_which_outputs_are_on(options):
    operator, x = OPERATORS["add_rms_norm_dynamic_quant"], np.ones((2, 4), np.float32)
    given = {parameter.name: parameter.default for parameter in operator.parameters} | options
    results = onepass.add_rms_norm_dynamic_quant(x, x, x[0], **options)
    assert [output.is_on(given) for output in operator.outputs] == [y is not None for y in results]


@pytest.mark.parametrize("return_sum", [False, True])
def test_the_table_knows_which_flags_turn_outputs_on(return_sum):
    given, x = {"return_normalized": not return_sum, "return_sum": return_sum}, np.ones((2, 4), "f")
    outputs = OPERATORS["add_layer_norm_dynamic_quant"].outputs
    results = onepass.add_layer_norm_dynamic_quant(x, x, **given)
    assert [output.is_on(given) for output in outputs] == [y is not None for y in results]
