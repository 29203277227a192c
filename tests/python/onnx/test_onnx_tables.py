"""Embedding tables in int8, and the calibration that token ids allow."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onepass.onnx
from onnx_helpers import model_of, session

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((500, 96), "f")
IDS = {"ids": np.array([[0, 499, -1, 7], [3, 3, -500, 8]])}
DATA = Path(__file__).parents[1] / "data"


def language_model(table=TABLE):
    """Its head is tied to its table."""
    body = """
        rows = Gather(table, ids)
        first = Gather(types, zeros)
        sum = Add(rows, first)
        scaled = Mul(sum, gamma)
        head = Transpose(table)
        logits = MatMul(scaled, head)
    """
    width = table.shape[1]
    gamma = np.where(np.arange(width) % 40 == 3, 30, 1).astype("f")
    table = table / np.sqrt(gamma)
    signature = (
        f"(int64[B, S] ids) => (float[B, S, {len(table)}] logits, float[B, S, {width}] rows)"
    )
    return model_of(
        signature, f"zeros = Sub(ids, ids) {body}", table=table, types=table[:2] / 9, gamma=gamma
    )


def errors(model, int8):
    pairs = zip(session(int8).run(None, IDS), session(model).run(None, IDS), strict=True)
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]


def test_a_tied_head_and_its_table_are_stored_once():
    model = language_model()
    int8, report = onepass.onnx.quantize(model)
    assert max(errors(model, int8)) < 0.02
    assert int8.ByteSize() < 0.28 * model.ByteSize()
    assert [entry.kind for entry in report.quantized] == ["MatMul", "Gather"]
    assert [entry.kind for entry in report.left_in_float] == ["Gather"]
    assert session(int8).get_outputs()[1].shape == ["B", "S", 96]
    with pytest.raises(Exception, match="out of data bounds"):
        session(int8).run(None, {"ids": np.array([[500]])})


@pytest.mark.parametrize(("dtype", "name"), [("f", "float"), ("e", "float16")])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3, 1)])
def test_indices_of_any_shape(dtype, name, shape):
    sizes = ", ".join(f"D{axis}" for axis in range(len(shape)))
    signature = f"(int32[{sizes}] ids) => ({name}[{sizes + ', ' * bool(shape)}96] y)"
    model = model_of(
        signature.replace("[]", ""), "y = Gather(table, ids)", table=TABLE.astype(dtype)
    )
    int8, report = onepass.onnx.quantize(model)
    ids = np.full(shape, 5, np.int32)
    (found,) = session(int8).run(None, {"ids": ids})
    assert (found.dtype, report.int8_share) == (dtype, 1)
    np.testing.assert_allclose(found, TABLE[ids], atol=0.04)


def test_skip_columns_and_values_that_are_not_finite():
    model = model_of("(int64[S] ids) => (float[S, 96] y)", "y = Gather(table, ids)", table=TABLE)
    assert not onepass.onnx.quantize(model, skip=["table"])[1].quantized
    columns = model_of(
        "(int64[S] ids) => (float[500, S] y)", "y = Gather<axis = 1>(table, ids)", table=TABLE
    )
    assert not onepass.onnx.quantize(columns)[1].quantized
    with pytest.raises(ValueError, match="not all finite"):
        onepass.onnx.quantize(
            model_of(
                "(int64[S] ids) => (float[S, 96] y)", "y = Gather(table, ids)", table=TABLE * np.inf
            )
        )


def test_a_model_that_takes_token_ids_calibrates_itself():
    model = language_model()
    (first, report), (second, _) = (onepass.onnx.quantize(model) for _ in range(2))
    assert first == second
    assert "calibrated 1 of 1 layers" in str(report)
    plain, _ = onepass.onnx.quantize(model, calibration=False)
    assert errors(model, first)[0] < 0.8 * errors(model, plain)[0]


def test_a_rare_token_in_channels_that_random_ids_leave_quiet_is_right():
    random = np.random.default_rng(1)
    table, weight = (random.standard_normal(shape, "f") for shape in ((20_000, 96), (96, 96)))
    table[:, 3], weight[3] = 30 * table[:, 3], weight[3] / 5
    table[:, 8:16], table[0, 8:16] = 0, 100
    signature = "(int64[B, S] ids) => (float[B, S, 96] y)"
    model = model_of(signature, "x = Gather(table, ids) y = MatMul(x, w)", table=table, w=weight)
    int8, report = onepass.onnx.quantize(model)
    assert "calibrated 1 of 1 layers" in str(report)
    found, right = (session(m).run(None, {"ids": np.array([[0]])})[0] for m in (int8, model))
    assert np.linalg.norm(found - right) < 0.02 * np.linalg.norm(right)


def test_the_file_of_version_1_runs():
    int8, model = (onnx.load(DATA / f"{name}_table_v1.onnx") for name in ("int8", "float"))
    ids = {"ids": np.array([[0, 5, 23]])}
    assert "RestoreRows" in {node.op_type for node in int8.graph.node}
    for found, right in zip(*(session(each).run(None, ids) for each in (int8, model)), strict=True):
        assert np.linalg.norm(found - right) < 0.02 * np.linalg.norm(right)
