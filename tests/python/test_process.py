"""Plans, inference, environment variables, threads, forks and memory."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import onepass
from helpers import assert_same_bits, normal, run_python
from onepass import TensorSpec, _core


def test_plans():
    onepass.set_num_threads(2)
    assert onepass.plan("layer_norm", (4096, 256), "float32") == (
        "normal",
        2,
        0,
        _core.active_instruction_set(),
    )
    assert (
        onepass.plan("add_rms_norm_dynamic_quant", (64, 16384), "float16", dst_type="int4").strategy
        == "single_row"
    )
    assert onepass.plan(onepass.rms_norm, (2, 1 << 22), "bfloat16").strategy == "slice_d"
    assert onepass.plan("layer_norm", (64, 64, 64), "float32", axis=0).strategy == "slice_d"
    for operator in (
        "add_layer_norm",
        "add_rms_norm",
        "dynamic_quant",
        "gated_activation",
        "bias_gate_gelu",
    ):
        assert onepass.plan(operator, (1, 768), "float32").tasks == 1
    assert onepass.plan("dequantize", (1, 768), "uint8", src_type="int4").tasks == 1


def test_plans_check_their_arguments():
    with pytest.raises(ValueError, match=r"plan: operator must be one of .* got 'softmax'"):
        onepass.plan("softmax", (1,), "float32")
    with pytest.raises(ValueError, match="must be even"):
        onepass.plan("bias_gate_gelu", (3, 5), "float32")
    with pytest.raises(ValueError, match="must not be negative, got -1"):
        onepass.plan("rms_norm", (-1, 5), "float32")
    with pytest.raises(ValueError, match="must have known sizes"):
        onepass.plan("rms_norm", (None, 5), "float32")


def test_inference():
    x = TensorSpec((None, 7, None), "bfloat16")
    result = onepass.infer(
        "add_rms_norm_dynamic_quant", x, x, TensorSpec((64,), "float32"), dst_type="int4"
    )
    assert result.y1 == ((None, 7, 32), "uint8")
    assert result.scale1 == ((None, 7), "float32")
    assert result.y2 is None
    assert onepass.infer("rms_norm", TensorSpec(None, "float16"), dtype="float32") == (
        None,
        "float32",
    )
    with pytest.raises(ValueError, match=r"gamma must broadcast to shape \[\?, 7, \?\]"):
        onepass.infer("layer_norm", x, normal((6, 4)))


def test_verbose_prints_one_line_a_call_on_the_capped_target():
    baseline = _core.supported_instruction_sets()[0]
    code = "onepass.rms_norm(np.ones((2, 8), 'float16'))"
    log = run_python(code, ONEPASS_VERBOSE="1", ONEPASS_TARGET=baseline).stderr
    assert re.fullmatch(
        r"onepass: rms_norm float16 \[2, 8\] plan=normal tasks=1 scratch=0 "
        rf"target={baseline} time=[\d.]+us\n",
        log,
    )
    assert run_python(code, ONEPASS_VERBOSE="0").stderr == ""


def test_an_unknown_target_is_an_error():
    result = run_python(
        "onepass.rms_norm(np.ones(8, 'float32'))", check=False, ONEPASS_TARGET="mmx"
    )
    assert re.search("ValueError: ONEPASS_TARGET must be one of .* got 'mmx'", result.stderr)


def test_importing_loads_no_framework():
    code = "import sys; print({'torch', 'onnx', 'onnxruntime', 'rich'} & set(sys.modules))"
    assert run_python(code).stdout == "set()\n"


def test_the_default_thread_count():
    assert run_python("print(onepass.get_num_threads())", OMP_NUM_THREADS="1").stdout == "1\n"
    pinned = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(onepass.get_num_threads())
    """
    assert run_python(pinned).stdout == "1\n"
    with pytest.raises(ValueError, match="the thread count must be from 1 to 1024, got 0"):
        onepass.set_num_threads(0)


def test_calls_from_several_threads():
    x = normal((3, 70000))
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(onepass.layer_norm, [x] * 16):
            assert_same_bits(y, onepass.layer_norm(x))


def test_python_exits_while_a_daemon_thread_is_in_a_call():
    code = """
        import threading, time
        x = np.ones((256, 1024), 'float32')
        def loop(call):
            while True:
                call(x)
        for call in (onepass.layer_norm, onepass.QuantizedLinear):
            threading.Thread(target=loop, args=[call], daemon=True).start()
        time.sleep(0.05)
    """
    assert run_python(code).stderr == ""


@pytest.mark.parametrize(
    "parent",
    ["pass", "import onepass; onepass.set_num_threads(2); onepass.layer_norm(x)"],
    ids=["imported after the fork", "OpenMP started"],
)
def test_a_forked_child_gets_its_threads_and_the_same_bits(parent):
    code = f"""if True:
        import os, signal, numpy as np
        x = np.random.default_rng(0).standard_normal((512, 1024), 'float32')
        {parent}
        if os.fork():
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(60)
        import onepass
        onepass.set_num_threads(1)
        y = onepass.layer_norm(x)
        before = len(os.listdir('/proc/self/task'))
        onepass.set_num_threads(3)
        assert onepass.layer_norm(x).tobytes() == y.tobytes()
        print(onepass.get_num_threads(), len(os.listdir('/proc/self/task')) - before)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3 2\n"


@pytest.mark.parametrize(
    "call",
    ["add_rms_norm_dynamic_quant(x, x, x[0])", "add_layer_norm(x, x.T)", "bias_gate_gelu(x),"],
)
def test_peak_memory_is_the_outputs(call):
    code = f"""
        def peak():
            return 1024 * int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])
        x = np.ones((4096, 4096), 'float16')
        before = peak()
        results = onepass.{call}
        outputs = sum(array.nbytes for array in results if array is not None)
        print((peak() - before + x.nbytes) / (outputs + x.nbytes))
    """
    assert 0.95 < float(run_python(code).stdout) < 1.05


def test_a_million_calls_do_not_grow_the_process():
    code = """
        import torch
        def resident():
            return int(open('/proc/self/status').read().split('VmRSS:')[1].split()[0])
        x, w = np.ones((1, 1, 4), 'float32'), np.ones((4, 4), 'float32')
        tensor, gru = torch.ones(1, 4), onepass.GRU(w[:3], w[:3, :1])
        for count in (1000, 250_000):
            before = resident()
            for _ in range(count):
                onepass.layer_norm(x), onepass.dynamic_quant(tensor), gru(x, [1])
                onepass.QuantizedLinear(w)
        print(resident() - before)
    """
    assert int(run_python(code).stdout) < 1024  # KiB, so about a byte a call


def test_an_object_that_is_alive_at_exit_prints_no_warning():
    code = "import ctypes, numpy, onepass; layer = onepass.QuantizedLinear(numpy.eye(4, dtype='f'))"
    code += "; ctypes.pythonapi.Py_IncRef(ctypes.py_object(layer))"
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr
