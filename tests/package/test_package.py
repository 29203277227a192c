"""Installs onepass as a stranger would, in new environments outside the checkout.

`make test-package` builds the wheel and the sdist, and runs this.
"""

import itertools
import os
import re
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

USE_ALL_THREE = """
import re
import numpy as np
import onepass.onnx
from onnx import parser

x = torch.randn(512, 1024)
torch.testing.assert_close(onepass.rms_norm(x), torch.rms_norm(x, [1024], eps=1e-6))
model = parser.parse_model('''
    <ir_version: 10, opset_import: ["": 21, "ai.onepass": 1]>
    norm (float[512, 1024] x) => (float[512, 1024] y) { y = ai.onepass.RmsNorm(x) }''')
session = onnxruntime.InferenceSession(model.SerializeToString(), onepass.onnx.session_options())
np.testing.assert_array_equal(session.run(None, {"x": x.numpy()})[0], onepass.rms_norm(x))
print(*set(re.findall(r"\\S*/lib[gi]?omp\\S*", open("/proc/self/maps").read())))
"""

SAVE = """
import onepass.torch, torch, transformers

model = transformers.AutoModel.from_config(transformers.BertConfig(num_hidden_layers=1)).eval()
onepass.torch.quantize(model)
model.save_pretrained("int8")
"""
LOAD = """
import onepass.torch, torch, transformers

model = transformers.AutoModel.from_pretrained("int8")
"""
RUN = "print(model, model(torch.tensor([[5, 6, 7]])).pooler_output.tolist())"


class Environment:
    def __init__(self, folder, *requirements):
        self.folder = folder
        venv.create(folder / "env", with_pip=True)
        self.run("pip", "install", "--quiet", "--no-compile", *requirements)

    def run(self, program, *arguments, status=0):
        done = subprocess.run(
            [self.folder / "env" / "bin" / program, *arguments],
            cwd=self.folder,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout


def built(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return Environment(
        tmp_path_factory.mktemp("full"), f"{built('*.whl')}[torch,onnx]", "mypy", "transformers"
    )


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_a_new_environment_quantizes_and_runs_a_model(way, tmp_path):
    source = {"wheel": built("*.whl"), "sdist": built("*.tar.gz"), "git": f"git+{ROOT.as_uri()}"}
    output = Environment(tmp_path, source[way], "onnx", "onnx-ir", "onnxruntime").run(
        "onepass", "demo"
    )
    assert re.search(r"onepass, int8 +[\d.]+ +[01]\.\d+%", output), output


def test_a_checkpoint_loads_in_another_process(full):
    saved, loaded = (full.run("python", "-c", start + RUN) for start in (SAVE, LOAD))
    assert "int8 Linear" in loaded
    assert saved == loaded


def test_the_wheel_needs_only_the_system(full):
    assert "-cp310-abi3-manylinux" in built("*.whl").name
    libraries = list((full.folder / "env").glob("lib/*/site-packages/onepass/*.so"))
    assert len(libraries) >= 2
    for library in libraries:
        dynamic = subprocess.check_output(["readelf", "--dynamic", library], text=True)
        assert not re.search(r"\(R(UN)?PATH\)", dynamic)
        needed = set(re.findall(r"\(NEEDED\).*\[(?:lib)?([^.-]+)", dynamic))
        assert needed <= {"c", "m", "gcc_s", "stdc++", "gomp", "pthread", "ld"}


def test_the_wheel_is_typed(full):
    code = "import onepass\nonepass.set_num_threads({})\n"
    full.run("mypy", "--strict", "-c", code.format(2))
    assert "incompatible type" in full.run("mypy", "--strict", "-c", code.format("'2'"), status=1)


@pytest.mark.parametrize(
    "order",
    [", ".join(names) for names in itertools.permutations(["torch", "onnxruntime", "onepass"])],
)
def test_any_import_order_shares_one_openmp(full, order):
    runtimes = full.run("python", "-c", f"import {order}\n{USE_ALL_THREE}").split()
    assert len(runtimes) == 1, runtimes
