"""The `onepass` command. Nothing here asserts a time."""

import json
import subprocess
import sys

import numpy as np
import pytest

import onepass
from onepass._cli import main
from onepass.bench._case import Random, all_benchmarks
from onepass.bench._peers import PEERS, Setting, as_arrays, to_torch
from onepass.bench._runner import check_peer

BENCH = ["bench", "--quick", "--stock-allocator", "--peer", "numpy", "--threads", "1"]


def test_info():
    output = subprocess.check_output([sys.executable, "-m", "onepass", "info"], text=True)
    assert onepass.__version__ in output
    assert onepass.plan("rms_norm", (1,), "float32").target in output


def test_bench_writes_a_table_and_its_files(tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
    files += ["--markdown", str(tmp_path / "out.md")]
    assert main([*BENCH, "*rms_norm", "--shape", "3x50", "--dtype", "float16", *files]) == 0
    assert "3x50" in capsys.readouterr().out
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(r["benchmark"], r["best_peer"]) for r in results] == [
        ("rms_norm", "numpy"),
        ("add_rms_norm", "numpy"),
    ]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert f"**{results[0]['ratio']:.2f}**" in (tmp_path / "out.md").read_text()
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["softmax"], "no operator matches 'softmax'"),
        (["rms_norm", "--dtype", "int4"], "none of these operators runs in int4"),
        (["rms_norm", "--shape", "5"], "rms_norm takes a --shape like"),
        (["--json", "no/such/folder/out.json"], "is not a writable folder"),
        (["--plot", "out.doc"], "--plot must end in"),
    ],
)
def test_bench_refuses_before_it_starts(arguments, text, capsys):
    assert main([*BENCH, *arguments]) == 1
    assert text in capsys.readouterr().err


def test_bench_does_not_time_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(onepass, "rms_norm", lambda x, gamma: np.zeros_like(x))
    assert main([*BENCH, "rms_norm"]) == 1
    assert "rms_norm 128x768 float32: y[0, 0] is 0.0" in capsys.readouterr().err


@pytest.mark.parametrize("benchmark", list(all_benchmarks()), ids=lambda benchmark: benchmark.name)
def test_every_peer_solves_every_benchmark_as_we_do(benchmark):
    for dtype in benchmark.targets:
        problem = benchmark.problem(Random(dtype), benchmark.shapes[0])
        arguments = [
            to_torch(array) for array in (*problem.inputs.values(), *problem.weights.values())
        ]
        outputs = as_arrays(problem.ours(*arguments))
        problem.check(*outputs)
        setting = Setting(problem, arguments, outputs, 1)
        for peer in ("numpy", "eager", "onnxruntime"):
            calls = list(PEERS[peer].forms(setting))
            assert calls
            for call in calls:
                check_peer(peer, call, setting)
