"""What `onepass fuse` does to files, and what it and --check say."""

import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from helpers import normal
from onepass import _files, _timing
from onepass._cli import main
from onepass.onnx._fuse import fuse
from onnx_helpers import assert_agree, model_of, session

ROWS = "(float[N, 512] x) => (float[N, 512] y)"
EXTERNAL = {"save_as_external_data": True, "location": "in.onnx.data"}


@pytest.fixture(autouse=True)
def _in_a_folder_with_made_up_times(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    times = {"0": [0.001, 0.004, 0.009], "1": [0.003, 0.001, 0.002]}
    monkeypatch.setattr(_timing, "interleave", lambda *_: times)


def store(body="y = LayerNormalization(x, g)", signature=ROWS, path="in.onnx", **options):
    model = model_of(signature, body, g=normal(512))
    onnx.save(model, path, **options)
    return model


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def refuses(tmp_path, capsys):
    def check(cause, *arguments):
        before = files(tmp_path)
        assert main(["fuse", *(arguments or ("in.onnx", "out.onnx"))]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
        assert files(tmp_path) == before

    return check


def test_nothing_that_was_given_is_overwritten(refuses):
    store(**EXTERNAL)
    os.link("in.onnx.data", "alias")
    np.savez("inputs.npz", x=normal((1, 512)))
    for target in ("in.onnx.data", "alias", "inputs.npz"):
        refuses("holds weights or inputs", "in.onnx", target, "--check", "--inputs=inputs.npz")
    assert main(["fuse", "in.onnx", "out.onnx"]) == 0  # ONNX Runtime reads hard links too.


@pytest.mark.parametrize("command", ["fuse", "quantize"])
def test_the_original_is_never_the_output(command, tmp_path, capsys):
    store()
    os.link("in.onnx", "hard")
    os.symlink("in.onnx", "soft")
    os.symlink(".", "here")
    for pair in ("in.onnx in.onnx", "in.onnx hard", "soft in.onnx", "in.onnx here/in.onnx"):
        before = (tmp_path / "in.onnx").read_bytes()
        assert main([command, *pair.split()]) == 1
        assert "it is the original" in capsys.readouterr().err
        assert (tmp_path / "in.onnx").read_bytes() == before


@pytest.mark.parametrize("is_replacing", [False, True])
def test_a_draft_that_fails_its_check_is_not_written(is_replacing, tmp_path):
    store(**EXTERNAL)
    if is_replacing:
        assert main(["fuse", "in.onnx", "out.onnx"]) == 0
    np.savez("narrow.npz", x=normal((4, 7)))
    before = files(tmp_path)
    for option in ("--tolerance=1e-12", "--inputs=narrow.npz"):
        assert main(["quantize", "in.onnx", "out.onnx", "--check", option]) == 1
        assert files(tmp_path) == before


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_trace(step, number, tmp_path, monkeypatch, request):
    store(**EXTERNAL)
    store(path="out.onnx")
    before, replace, steps = files(tmp_path), _files.replace, iter(range(2))

    def interrupted(*paths):
        if next(steps) == step:
            signal.getsignal(number)(number, None)
        replace(*paths)

    monkeypatch.setattr(_files, "replace", interrupted)
    # A shell starts a job in the background with this signal ignored.
    before_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before_handler))
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["fuse", "in.onnx", "out.onnx"]))
    assert stop.value.code == 128 + number
    assert set(tmp_path.iterdir()) == before.keys()
    assert files(tmp_path) == before


def test_a_model_in_a_hubs_cache(tmp_path, refuses):
    snapshot = tmp_path / "snapshots" / "main"
    for folder in (snapshot, tmp_path / "blobs"):
        folder.mkdir(parents=True)
    store(**EXTERNAL)
    for name, blob in (("in.onnx", "a"), ("in.onnx.data", "b")):
        os.rename(name, f"blobs/{blob}")
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert main(["fuse", f"{snapshot}/in.onnx", "out.onnx", "--check"]) == 0
    os.rename("blobs/b", "elsewhere")
    (tmp_path / "blobs" / "b").symlink_to("../elsewhere")
    refuses("outside its folder", f"{snapshot}/in.onnx", "out.onnx")


def test_a_location_may_not_leave_the_folder(tmp_path, refuses):
    model = store(**EXTERNAL)
    os.mkdir("inner")
    for location in ("../in.onnx.data", f"{tmp_path}/in.onnx.data"):
        model.graph.initializer[0].external_data[0].value = location
        (tmp_path / "inner" / "in.onnx").write_bytes(model.SerializeToString())
        refuses("outside its folder", "inner/in.onnx", "out.onnx")


def test_external_data_in_a_function_moves_with_the_model():
    model = store("n = LayerNormalization(x, g) y = own.shift(n)")
    nodes = [
        helper.make_node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(normal(512))),
        helper.make_node("Add", ["a", "c"], ["b"]),
    ]
    opsets = [helper.make_opsetid("", 18)]
    model.functions.append(helper.make_function("own", "shift", ["a"], ["b"], nodes, opsets))
    model.opset_import.add(domain="own", version=1)
    inputs = {"x": normal((2, 512))}
    expected = session(model).run(None, inputs)
    onnx.save(model, "in.onnx", convert_attribute=True, **EXTERNAL)
    os.mkdir("other")
    assert main(["fuse", "in.onnx", "other/out.onnx"]) == 0
    for moved in (onnx.load("other/out.onnx"), fuse.fuse("in.onnx")[0]):
        assert_agree(session(moved).run(None, inputs), expected, 1e-5)


def test_the_output_keeps_its_kind_and_mode(tmp_path, refuses):
    store(**EXTERNAL)
    os.mkfifo("pipe")
    os.symlink("in.onnx", "link")
    refuses("not a plain", "in.onnx", "pipe")
    refuses("it is a link", "in.onnx", "link")
    (tmp_path / "out.onnx").touch(0o600)
    assert main(["fuse", "in.onnx", "out.onnx"]) == 0
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("out.onnx*")} == {0o600}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = LayerNormalization()", "input size 0"),
        ('y = LayerNormalization<epsilon="a">(x, g)', "epsilon"),
        ("y = Add(x)", "input size 1"),
        ('y = Add(x, "")', "empty string"),
        ("y = Add(x, absent)", "nothing gives the value absent"),
        ("y = Neg(z) z = Neg(y)", "cycle"),
        ("y = Neg(x) y = Abs(x)", "two values are named y"),
        ("y = Unheard(x)", "ONNX Runtime cannot load in.onnx"),
    ],
)
def test_a_damaged_model_gets_one_line(body, cause, refuses):
    store(body)
    refuses(cause)


def test_a_result_that_does_not_load_replaces_nothing(monkeypatch, refuses):
    store()
    monkeypatch.setattr(fuse, "commit", lambda editor: editor.view.stored.proto.graph.node.pop())
    store(path="out.onnx")
    refuses("cannot load the result")


def test_a_model_for_another_library_only_gets_a_new_file(capsys, refuses):
    model = store("n = LayerNormalization(x, g) y = other.Thing(n)")
    model.opset_import.add(domain="other", version=1)
    onnx.save(model, "in.onnx")
    assert main(["fuse", "in.onnx", "out.onnx"]) == 0
    assert "Unproved" in capsys.readouterr().out
    refuses("needs a library for other")


def test_damaged_inputs_get_one_line(tmp_path, refuses):
    store()
    np.savez_compressed("x.npz", x=normal((4, 512)))
    np.save("x.npy", normal(4))
    whole = (tmp_path / "x.npz").read_bytes()
    scrambled = whole[:60] + bytes(range(200, 250)) + whole[110:]
    for content in (b"", whole[:-30], scrambled, (tmp_path / "x.npy").read_bytes()):
        (tmp_path / "x.npz").write_bytes(content)
        refuses("x.npz is not an .npz file", "in.onnx", "out.onnx", "--check", "--inputs=x.npz")


def check(capsys, *arguments):
    status = main(["fuse", "in.onnx", "out.onnx", "--check", *arguments])
    return status, capsys.readouterr().out


def test_inputs_may_be_big_endian(capsys):
    store("n = LayerNormalization(x, g) y = Add(n, x)")
    outputs = []
    for order in "<>":
        np.savez("x.npz", x=normal((4, 512)).astype(f"{order}f4"))
        outputs.append(check(capsys, "--inputs=x.npz"))
    assert outputs[0] == outputs[1]


def test_names_are_escaped_everywhere(capsys):
    model = store()
    node = model.graph.node[0]
    node.name = node.output[0] = model.graph.output[0].name = "\x1b[2J"
    onnx.save(model, "in.onnx")
    assert check(capsys)[1].count("\\x1b[2J") == 2
    del node.input[:]
    onnx.save(model, "in.onnx")
    assert main(["fuse", "in.onnx", "out.onnx"]) == 1
    error = capsys.readouterr().err
    assert "\\x1b[2J" in error
    assert "\x1b" not in error


def test_the_check_gives_a_verdict_and_figures_that_agree(capsys):
    store()
    status, output = check(capsys, "--quantize=int8")
    assert status == 0
    assert "found no recurrent layer" in output
    assert "onepass.onnx.session_options()" in output
    assert "original 4 ms (1 to 9), fused 2 ms (1 to 3): 2.00x" in output
    assert re.search(r"allowed 1.0e-04; the original's own \d", output)
    assert output.endswith("Passed, on made-up inputs.\n")
    status, output = check(capsys, "--tolerance=1e-12")
    assert status == 1
    assert "Failed: y beyond the tolerance" in output


@pytest.mark.parametrize(
    "tail",
    [
        "y = Reshape(n, size)",
        *(
            f"z = Sub(size, size) f = Cast<to=1>(z) {end}"
            for end in ("y = Mul(n, f)", "m = Mul(n, f) y = Exp(m)")
        ),
    ],
)
def test_the_check_says_which_real_inputs_it_needs(tail, capsys):
    signature = "(float[N, 512] x, int64[1] size) => (float y)"
    model = store(f"n = LayerNormalization(x, g) {tail}", signature)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, "in.onnx")
    np.savez("x.npz", x=normal((1, 512)))
    status, output = check(capsys, "--inputs=x.npz")
    assert status == 3
    assert "needs real inputs for size (" in output
    assert "Wrote out.onnx" in output
    store(path="out.onnx")
    before = files(Path())
    assert check(capsys, "--inputs=x.npz")[0] == 3
    assert files(Path()) == before
