"""The entry points without the Python functions, the library's lifetime, and the manual's page."""

import re
import subprocess
import sys
from pathlib import Path

import mindspore
import numpy as np
import pytest

import onepass.mindspore as fused
from tensors import array, normal

OPTIONS = [1, 1e-5, -1, 0, 0]


@pytest.mark.parametrize(
    ("inputs", "options", "output", "message"),
    [
        (1, np.float32(OPTIONS), (2, 6), "the last input must be the options"),
        (1, np.float64([OPTIONS]), (2, 6), "must be a vector"),
        (1, np.float64(OPTIONS[:-1]), (2, 6), "option gamma_offset is missing"),
        (1, np.float64([*OPTIONS, 0]), (2, 6), "expected 5 options, got 6"),
        (1, np.float64([3, 1e-5, -1, 0, 0]), (2, 6), "input gamma is missing"),
        (1, np.float64([9, 1e-5, -1, 0, 0]), (2, 6), "beyond the last input"),
        (1, np.float64([1, 1e-5, np.nan, 0, 0]), (2, 6), "option axis must be an integer"),
        (1, np.float64([1, 1e-5, -1, 1, 0]), (2, 6), "output mean is missing"),
        (2, np.float64(OPTIONS), (2, 6), "expected 1 inputs before the options, got 2"),
        (1, np.float64(OPTIONS), (2, 5), "[2, 5]"),
    ],
)
def test_a_wrong_call_fails_with_its_reason(inputs, options, output, message, capfd):
    kernel = mindspore.ops.Custom(
        f"{fused.library_path()}:OnepassLayerNorm", output, mindspore.float32, "aot"
    )
    kernel.add_prim_attr("case", message)
    with pytest.raises(RuntimeError, match="OnepassLayerNorm"):
        array(kernel(*[normal((2, 6))] * inputs, mindspore.Tensor(options)))
    assert message in capfd.readouterr().err


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_a_process_exits_cleanly_after_threaded_calls(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    run_python("""
import sys, onepass
assert "mindspore" not in sys.modules
import mindspore, numpy as np, onepass.mindspore

x = np.random.default_rng(0).standard_normal((512, 4096), np.float32)
assert onepass.plan("layer_norm", x.shape, "float32").tasks > 1
y = onepass.mindspore.layer_norm(mindspore.Tensor(x)).asnumpy()
assert np.array_equal(y, onepass.layer_norm(x))
""")


def test_the_library_stays_loaded_once_it_is_closed():
    run_python(f"""
import ctypes, _ctypes
_ctypes.dlclose(ctypes.CDLL({fused.library_path()!r})._handle)
assert "libonepass_mindspore" in open("/proc/self/maps").read()
""")


def test_the_manuals_example():
    """It is marked "py", since tests/python runs those marked "python" without MindSpore."""
    page = Path(__file__).parents[2] / "docs" / "mindspore.md"
    (sample,) = re.findall(r"```py\n(.*?)```", page.read_text(), re.DOTALL)
    exec(compile(sample, str(page), "exec"), {})
