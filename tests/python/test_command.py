"""The `onepass` command. Nothing here asserts a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onepass
from onepass._cli import main
from onepass.bench import _busy, _sweep
from onepass.bench._case import Random, all_benchmarks, per_channel_int8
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


def test_bench_beside_busy_programs_ends_them(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_busy, "_WINDOW", 0.001)
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    before, file = children.read_text(), tmp_path / "out.json"
    options = ["--busy", "--threads=2", "--dtype=float32", f"--json={file}"]
    assert main([*BENCH, "rms_norm", *options]) == 0
    (result,) = json.loads(file.read_text())["results"]
    assert len(result["ratios"]) == 4
    assert f"{result['ratios'][3]:.2f}" in capsys.readouterr().out
    assert children.read_text() == before


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["softmax"], "no operator matches 'softmax'"),
        (["rms_norm", "--dtype", "int4"], "none of these operators runs in int4"),
        (["rms_norm", "--shape", "5"], "rms_norm takes a --shape like"),
        (["--json", "no/such/folder/out.json"], "is not a writable folder"),
        (["--onednn", "no/such/program"], "--onednn takes a program"),
        (["--plot", "out.doc"], "--plot must end in"),
        (["--json", "out", "--markdown", "./out"], "must name different files"),
        (["--busy"], "give --threads 2 or more"),
        (["--busy", "--sweep"], "--busy does not go with --sweep"),
    ],
)
def test_bench_refuses_before_it_starts(arguments, text, capsys):
    assert main([*BENCH, *arguments]) == 1
    assert text in capsys.readouterr().err


@pytest.mark.parametrize(
    ("targets", "largest"), [(["avx2", "avx512"], 63), (["avx512_vnni"], 127), (["neon"], 127)]
)
def test_peer_weights_lose_a_bit_only_where_sums_saturate(targets, largest, monkeypatch):
    monkeypatch.setattr(onepass._core, "supported_instruction_sets", lambda: targets)
    quantized, _ = per_channel_int8(np.array([[2.0, -2.0]], np.float32), 1)
    assert quantized.tolist() == [[largest, -largest]]


def test_bench_does_not_time_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(onepass, "rms_norm", lambda x, gamma: np.zeros_like(x))
    assert main([*BENCH, "rms_norm"]) == 1
    assert "rms_norm 128x768 float32: y[0, 0] is 0.0" in capsys.readouterr().err


@pytest.mark.parametrize("mode", [[], ["--sweep"]])
def test_a_failed_check_does_not_lose_the_other_cases(mode, monkeypatch, tmp_path, capsys):
    right = onepass.rms_norm
    monkeypatch.setattr(onepass, "rms_norm", lambda x, gamma: right(x, gamma) if len(x) != 5 else x)
    shapes = ["--shape=9x40", "--shape=5x40", "--shape=2x40", "--dtype=bfloat16"]
    assert main([*BENCH, *mode, "rms_norm", *shapes, f"--json={tmp_path / 'out'}"]) == 1
    assert "rms_norm 5x40 bfloat16" in capsys.readouterr().err
    document = json.loads((tmp_path / "out").read_text())
    assert sorted(result["shape"] for result in document["results"]) == [[2, 40], [9, 40]]
    assert len(document["failures"]) == 1
    (tmp_path / "out").write_text("a whole run")
    assert main([*BENCH, *mode, "rms_norm", *shapes, f"--json={tmp_path / 'out'}"]) == 1
    assert "were left as they were" in capsys.readouterr().err
    assert (tmp_path / "out").read_text() == "a whole run"


@pytest.mark.parametrize(
    "benchmark",
    [*all_benchmarks(), *all_benchmarks(sweep=True)],
    ids=lambda benchmark: benchmark.name,
)
def test_every_peer_solves_every_benchmark_as_we_do(benchmark):
    for dtype in benchmark.goals:
        problem = benchmark.problem(Random(dtype), benchmark.shapes[0])
        arguments = [
            to_torch(array) for array in (*problem.inputs.values(), *problem.weights.values())
        ]
        outputs = as_arrays(problem.ours(*arguments))
        problem.check(*outputs)
        wanted = as_arrays(problem.stand_in(*arguments)) if problem.stand_in else outputs
        setting = Setting(problem, arguments, wanted, 1)
        for peer in ("numpy", "eager", "onnxruntime"):
            calls = list(PEERS[peer].forms(setting))
            assert calls
            for call in calls:
                check_peer(peer, call, setting)


def test_a_sweep_times_close_cases_again_and_draws_them(tmp_path, monkeypatch):
    monkeypatch.setattr(_sweep, "_is_close", lambda result: result.shape == (7, 35))
    files = [
        f"--{kind}={tmp_path / name}"
        for kind, name in (("json", "a"), ("markdown", "b"), ("plot", "c.png"))
    ]
    assert main([*BENCH, "--sweep", "quant to *4", "--shape", "7x36", *files]) == 0
    assert main([*BENCH, "--sweep", "rms_norm", "--shape=7x35", "--shape=1x16", *files]) == 0
    results = json.loads((tmp_path / "a").read_text())["results"]
    assert {tuple(r["shape"]): r["floor"] is not None for r in results} == {
        (7, 35): True,
        (1, 16): False,
    }
    assert "of 2 cases" in (tmp_path / "b").read_text()
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_onednn_is_compared_with_our_time_in_cpp(tmp_path):
    runs = [
        {"name": "ours/real_time", "real_time": 1000},
        {"name": "onednn/real_time", "real_time": 1},
    ]
    program = tmp_path / "stand-in"
    program.write_text(f"#!/bin/sh\necho '{json.dumps({'benchmarks': runs})}'\n")
    program.chmod(0o755)
    options = ["--dtype=float32", f"--onednn={program}", f"--json={tmp_path / 'out'}"]
    assert main([*BENCH, "layer_norm", *options]) == 0
    (result,) = json.loads((tmp_path / "out").read_text())["results"]
    assert (result["best_peer"], result["ratio"]) == ("onednn", pytest.approx(0.001))
