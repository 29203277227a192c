"""The demo, and the custom-operator library with no Python around it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onepass.onnx
from onepass import _timing
from onepass._cli import main
from onepass.bench._demo import encoder

ROOT = Path(__file__).parents[3]


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(_timing, "seconds_per_call", lambda call, duration: 1.0)
    monkeypatch.setattr(_timing, "keep_freed_memory", lambda: None)


def errors_in(output):
    return [float(error) for error in re.findall(r"(?:float|int8) +[\d.]+ +([\d.]+)%", output)]


@pytest.mark.usefixtures("untimed")
def test_the_demo_fits_a_screen(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert len(output.splitlines()) <= 24
    assert max(map(len, output.splitlines())) <= 80
    exact, theirs, ours = errors_in(output)
    assert exact == 0 < ours < theirs
    assert "--skip-padding" in output
    operators = re.findall(r" ([\d.]+) +([\d.]+) +([\d.]+)x *$", output, re.MULTILINE)
    assert len(operators) == 5
    assert all(f"{float(peer) / float(own):.2f}" == ratio for peer, own, ratio in operators)


def test_registering_the_library_does_not_import_the_passes():
    code = "import sys, onepass.onnx; onepass.onnx.session_options(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "onnxruntime" in modules
    assert not {"onnx", "onnx_ir", "sympy"} & {*modules}


@pytest.mark.usefixtures("untimed")
def test_the_demo_takes_a_users_model(tmp_path, capsys):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
        layer (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, weight) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="f"), "weight"))
    onnx.save(model, path := tmp_path / "[bold]:smile:.onnx")
    assert main(["demo", str(path)]) == 0
    output = capsys.readouterr().out
    assert path.name in output.replace("\n", "")
    assert len(errors_in(output)) == 3
    assert list(tmp_path.iterdir()) == [path]
    assert main(["demo", str(tmp_path / "absent.onnx")]) == 1
    assert "absent.onnx" in capsys.readouterr().err


def test_info_names_a_library_that_needs_neither_python_nor_openmp(capsys):
    main(["info"])
    assert onepass.onnx.library_path() in capsys.readouterr().out
    dynamic = subprocess.check_output(
        ["readelf", "--dynamic", onepass.onnx.library_path()], text=True
    )
    needed = set(re.findall(r"\(NEEDED\).*\[(?:lib)?([^.-]+)", dynamic))
    assert "c" in needed <= {"c", "m", "gcc_s", "stdc++", "pthread", "ld"}


def test_the_c_example_runs_a_quantized_model(tmp_path):
    if not (headers := os.environ.get("ONEPASS_ORT_HEADERS")):
        pytest.skip("ONEPASS_ORT_HEADERS must name ONNX Runtime's headers, as `make test` does")
    model, _ = onepass.onnx.quantize(encoder.build())
    assert [node.op_type for node in model.graph.node].count("Attention") == encoder.LAYERS
    onnx.save(model, path := tmp_path / "int8.onnx")
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    options = (
        "-std=c11",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-isystem{headers}",
        f"-Wl,-rpath,{tmp_path}",
    )
    program = tmp_path / "embed"
    subprocess.run(
        ["cc", *options, ROOT / "examples/c/embed.c", runtime, "-o", program], check=True
    )
    printed = subprocess.check_output([program, onepass.onnx.library_path(), path, "5", "70", "9"])
    tokens = np.array([[5, 70, 9]])
    session = onnxruntime.InferenceSession(path, onepass.onnx.session_options())
    (expected,) = session.run(None, {"input_ids": tokens, "attention_mask": np.ones_like(tokens)})
    np.testing.assert_array_equal(np.array(printed.split(), np.float32), expected[0, 0, :8])
