"""--check finds a wrong model by itself, and reads inputs as users save them."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import onepass.onnx
from helpers import normal
from onepass import _timing
from onepass._cli import main
from onepass._report import Entry, Report
from onepass.onnx._runtime import check
from onnx_helpers import model_of

TEXT = "(int64[B, S] ids, int64[B, S] m) => (float[B, S, 32] y)"
ROWS = "(float[N, 32] x) => (float[N, 32] y)"
CONSTANTS = {
    "table": normal((50, 32)), "w": normal((32, 32), seed=1), "zero": 0.0, "one": 1.0,
    "hidden": -1e4, "tiny": 1e-8, "cap": 200.0, "first": [1], "second": [2], "axis": 1,
    "window": 64.0, "end": 250.0,
}  # fmt: skip
ATTENTION = """
    e = Gather(table, ids) t = Transpose<perm=[0, 2, 1]>(e) f = Cast<to=1>(m)
    keys = Unsqueeze(m, first) queries = Unsqueeze(m, second) real = Cast<to=9>(keys)
    same = Equal(keys, queries) flat = Mul(f, zero) ones = Add(flat, one) at = CumSum(ones, axis)
    here = Unsqueeze(at, first) there = Unsqueeze(at, second) apart = Sub(here, there)
    far = Abs(apart) near = Less(far, window) local = And(near, real) both = And(same, real)
    early = Less(there, end) kept = Unsqueeze(f, second) count = ReduceSum(kept, first)
    column = Identity(count) leading = LessOrEqual(here, column)
    bias = Where({mask}, zero, hidden) wide = Mul(apart, zero) scores = Add(wide, bias)
    p = Softmax(scores) h = MatMul(p, e) {tail}"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_made_up_times(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_timing, "interleave", lambda *_: {"0": [1.0], "1": [1.0]})


def verdict(signature, original, changed, **given):
    """With the tolerance of int8, which is the widest."""
    for name, body in (("a", original), ("b", changed)):
        onnx.save(model_of(signature, body, **CONSTANTS), name)
    report = Report(quantized=[Entry("", "", "")])
    return check.run(Path("a"), Path("b"), "new", given, (0, 0), None, report)[0]


def attention(mask="real", tail="y = Identity(h)"):
    body = ATTENTION.format(mask=mask, tail=tail)
    return body if mask == "both" else body.replace("Equal(keys, queries)", "Identity(real)")


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize(
    ("original", "changed", "trial"),
    [
        (attention(), attention(tail="y = Mul(h, kept)"), "(padding|a long row)"),
        (attention(), attention("leading"), "padding on the left"),
        (attention("local"), attention(), "a long row"),
        (attention("both"), attention(), ""),
    ],
    ids=["zeros", "left", "window", "documents"],
)
def test_faults_of_masks_and_lengths(original, changed, trial, is_given, capsys):
    given = {"ids": np.arange(24).reshape(2, 12), "m": np.ones((2, 12), np.int64)}
    given = given if is_given else {}
    assert verdict(TEXT, original, original, **given) == check.PASSED
    capsys.readouterr()
    assert verdict(TEXT, original, changed, **given) == check.FAILED
    assert re.search(f"on {trial}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("original", "changed", "words"),
    [
        ("y = Min(s, cap)", "y = Identity(s)", "on large values"),
        ("y = Max(s, tiny)", "y = Relu(s)", "falls below its floor"),
        ("c = Max(s, tiny) y = Log(c)", "c = Relu(s) y = Log(c)", "values are finite"),
    ],
)
def test_faults_of_floors_and_caps(original, changed, words, capsys):
    assert verdict(ROWS, *(f"s = MatMul(x, w) {t}" for t in (original, changed))) == check.FAILED
    assert words in capsys.readouterr().out


def test_trials_fall_back_on_the_given_sizes():
    signature, head = "(float[B, S] x) => (float[B, 32] y)", "s = MatMul(x, w)"
    bodies = f"{head} y = Min(s, cap)", f"{head} y = Identity(s)"
    assert verdict(signature, *bodies, x=normal((2, 32))) == check.FAILED


def test_one_bad_row_does_not_hide_among_many():
    first = "a = Abs(x) b = Sign(a) at = CumSum(b, origin) is_off = Equal(at, end)"
    origin = "origin = Constant<value_int=0>()"
    changed = f"{origin} {first} y = Where(is_off, zero, x)"
    assert verdict(ROWS, "y = Identity(x)", changed) == check.FAILED


def test_both_branches_of_a_flag_are_compared():
    signature = "(float[N, 32] x, bool flag) => (float[N, 32] y)"
    for wrong in ("y = Where(flag, x, one)", "y = Where(flag, one, x)"):
        assert verdict(signature, "y = Identity(x)", wrong) == check.FAILED


def test_a_model_that_magnifies_any_rounding_is_held_to_the_given_inputs():
    body = "s = MatMul(x, w) t = Mul(s, gain) y = Sin(t)"
    onnx.save(model_of(TEXT, f"x = Gather(table, ids) {body}", gain=3.5, **CONSTANTS), "in")
    assert main(["quantize", "in", "out", "--check"]) == 0
    np.savez("x.npz", ids=IDS, m=MASK)
    assert main(["quantize", "in", "out", "--check", "--inputs=x.npz"]) == 1


def test_what_is_nan_in_the_original_is_not_passed():
    body = "z = Mul(x, zero) y = Div(z, z)"
    assert verdict(ROWS, body, body, x=normal((2, 32))) == check.UNDECIDED


def test_a_source_in_int8_has_an_error_of_its_own(capsys):
    """One loud row sets the scale that ONNX Runtime gives to all of them."""
    body = "e = Gather(table, ids) s = MatMul(e, w) y = LayerNormalization(s, g)"
    table = normal((50, 32)) * np.where(np.arange(50) % 8, 1, 100)[:, None]
    model = model_of(TEXT, body, table=table, w=CONSTANTS["w"], g=np.ones(32))
    quantize_dynamic(model, "in.onnx", op_types_to_quantize=["MatMul"], reduce_range=True)
    assert main(["quantize", "in.onnx", "out.onnx", "--check"]) == 0
    assert main(["quantize", "in.onnx", "out.onnx", "--check", "--tolerance=0.1"]) == 1


IDS, MASK = np.arange(24).reshape(2, 12), np.arange(24).reshape(2, 12) < 20


def run_with(arrays, option, capsys):
    body = "e = Gather(table, ids) s = MatMul(e, w) k = Unsqueeze(m, second) y = Mul(s, k)"
    onnx.save(model_of(TEXT.replace("int64[B, S] m", "float[B, S] m"), body, **CONSTANTS), "in")
    np.savez("x.npz", *arrays) if isinstance(arrays, tuple) else np.savez("x.npz", **arrays)
    status = main(["quantize", "in", "out", "--check", f"--{option}=x.npz"])
    return status, capsys.readouterr()


@pytest.mark.parametrize("option", ["inputs", "calibration"])
def test_arrays_as_users_save_them(option, capsys):
    status, expected = run_with({"ids": IDS, "m": MASK.astype("f")}, option, capsys)
    assert status == 0
    for arrays in (
        {"ids": IDS.astype(np.int32), "m": MASK.astype(np.float64)},
        {"ids": np.asfortranarray(IDS, float), "m": MASK},
        (IDS.astype(np.uint16), MASK.astype(int)),
    ):
        assert run_with(arrays, option, capsys) == (0, expected)
    extras = {"labels": np.zeros(5), "texts": np.array(["a", None])}
    status, found = run_with({"ids": IDS, "m": MASK} | extras, option, capsys)
    note = "x.npz also holds labels, texts, which the model does not take.\n"
    assert (status, found.out.replace(note, "")) == (0, expected.out)
    assert note in found.out
    assert run_with({"ids": IDS[0], "m": MASK[0]}, option, capsys)[0] == 0


@pytest.mark.parametrize("option", ["inputs", "calibration"])
@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"ids": IDS + 0.5, "m": MASK}, "ids holds 0.5, but the model takes int64"),
        ({"ids": IDS, "m": MASK * 1e300}, "m holds 1e+300, but the model takes float32"),
        ({"ids": np.array([["a"]]), "m": MASK}, "but the model takes int64"),
        ({"tokens": IDS}, "holds tokens, but the model's inputs are ids, m"),
    ],
)
def test_unusable_arrays_are_named(option, arrays, cause, capsys):
    status, output = run_with(arrays, option, capsys)
    assert status == 1
    assert cause in output.err
    assert not Path("out").exists()


@pytest.mark.parametrize(("bits", "share"), [(4, 1 / 3), (8, 1)])
def test_layers_that_are_quantized_already_are_listed(bits, share):
    body = f"""
        s = com.microsoft.MatMulNBits<K=32, N=32, bits={bits}, block_size=32>(x, packed, steps)
        t = com.microsoft.MatMulNBits<K=32, N=32, bits={bits}, block_size=32>(s, other, steps)
        y = MatMul(t, w)"""
    packed = np.zeros((32, 1, 4 * bits), np.uint8)
    model = model_of(ROWS, body, packed=packed, other=packed, steps=np.ones(32), w=CONSTANTS["w"])
    model.opset_import.add(domain="com.microsoft", version=1)
    report = onepass.onnx.quantize(model)[1]
    assert report.int8_share == share
    assert [entry.name for entry in report.left_in_float] == ["s", "t"]
    assert f"2 MatMulNBits: it is quantized already, in blocks of {bits} bits" in str(report)
    assert "Left in float" not in str(report)
