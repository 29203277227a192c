"""Ways in which fusing could disturb its process, or hide an error, each with its right result."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.gemma.modeling_gemma import GemmaMLP, GemmaRMSNorm

import onepass
import onepass.torch
from helpers import run_python
from onepass.torch import fuse, unfuse
from onepass.torch._modules import norm_mixins
from torch_helpers import kernel_calls, quantized, randomized

pytestmark = pytest.mark.usefixtures("no_grad")


def gemma_parts():
    config = transformers.GemmaConfig(hidden_size=8, intermediate_size=12)
    return randomized(nn.Sequential(GemmaRMSNorm(8), GemmaMLP(config), nn.LSTM(8, 8)))


@pytest.mark.parametrize(
    "mode",
    [
        lambda: FlopCounterMode(display=False),
        FakeTensorMode,
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu", torch.bfloat16),
    ],
)
def test_the_callers_modes_do_not_reach_the_probe(mode):
    model, x = gemma_parts(), torch.randn(3, 2, 8)
    expected = model(x)
    with mode() as entered:
        fuse(model)
    with kernel_calls() as calls:
        assert_close(model(x), expected)
    assert calls == ["rms_norm", "gated_activation", "lstm"]
    assert not isinstance(entered, FlopCounterMode) or not entered.get_flop_counts()


def test_a_probe_in_which_no_kernel_runs_proves_nothing(monkeypatch):
    monkeypatch.setattr(norm_mixins, "able", lambda *_: False)
    assert [entry.detail for entry in fuse(GemmaRMSNorm(8)).skipped] == [
        "no kernel ran in its probe"
    ]


def test_another_thread_sees_nothing_of_a_probe():
    def state():
        return torch.get_rng_state().tolist(), torch.get_default_dtype(), list(warnings.filters)

    model, seen, hooked = gemma_parts(), [], []

    class Watched(type(model[0])):
        def _norm(self, x):
            seen.append(pool.submit(state).result())
            return super()._norm(x)

    model[0].__class__ = Watched
    fuse(copy.deepcopy(model[2]))  # The imports that it causes may add filters.
    torch.set_default_dtype(torch.float64)
    try:
        with (
            ThreadPoolExecutor(1) as pool,
            nn.modules.module.register_module_forward_hook(lambda *call: hooked.append(call)),
        ):
            before = state()
            assert [entry.name for entry in fuse(model).fused] == ["1", "2"]
    finally:
        torch.set_default_dtype(torch.float32)
    assert seen
    assert all(each == before for each in seen)
    assert not hooked


def test_a_mistyped_target_is_raised_and_large_meta_modules_cost_nothing():
    code = """
        import resource, pytest, torch, onepass.torch
        from onepass import _core
        lstm = onepass.torch.nn.LSTM(4, 4, quantize="int8").requires_grad_(False)
        for call in (lambda: onepass.torch.fuse(lstm, "int8"), lambda: lstm(torch.ones(2, 4))):
            with pytest.raises(ValueError, match="ONEPASS_TARGET must be one of"):
                call()
        import ctypes
        ctypes.CDLL(None).unsetenv(b"ONEPASS_TARGET")
        with torch.device("meta"):
            model = torch.nn.Sequential(
                torch.nn.LSTM(4096, 4096, 2), torch.nn.GRUCell(8192, 8192),
                torch.nn.LayerNorm((512, 512, 512)), torch.nn.GroupNorm(2, 1 << 26),
            )
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert len(onepass.torch.fuse(model).fused) == 4
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_python(code, ONEPASS_TARGET="AVX2").stdout) < 50_000  # KiB


def test_int8_without_a_recurrent_layer_says_so():
    assert "use onepass.torch.quantize" in str(fuse(nn.LayerNorm(8), quantize="int8"))
    assert not fuse(nn.LayerNorm(8)).notes
    assert "changed nothing" not in str(fuse(nn.GRU(8, 8), quantize="int8"))


def test_writes_that_pytorch_does_not_count():
    stock, x = nn.LSTM(64, 64), torch.randn(3, 2, 64)
    ours = copy.deepcopy(stock)
    fuse(ours)
    for name, index in (
        ("weight_hh_l0", slice(17, 48)),
        ("weight_ih_l0", 255),
        ("weight_hh_l0", (slice(None), 63)),
        ("bias_ih_l0", 5),
        ("weight_hh_l0", (130, 7)),
        ("weight_ih_l0", (255, 62)),
    ):
        ours(x)
        for module in (stock, ours):
            getattr(module, name).data[index] = 0
        assert_close(ours(x), stock(x))
    for module in (stock, ours):
        module.weight_ih_l0.detach().numpy()[3, :48] *= -1
    assert_close(ours(x), stock(x))


@pytest.mark.parametrize("size", [0, 16])
def test_a_tensor_without_its_memory_is_refused(size):
    def freed(tensor):
        tensor.untyped_storage().resize_(size)
        return tensor

    norm, lstm, x = onepass.torch.nn.LayerNorm(8), onepass.torch.nn.LSTM(8, 8), torch.randn(3, 8)
    lstm(x)
    freed(norm.weight), freed(lstm.weight_hh_l0)
    for call in (
        lambda: norm(x),
        lambda: lstm(x),
        lambda: onepass.torch.nn.GRUCell(8, 8)(x, freed(x.clone())),
        lambda: onepass.rms_norm(freed(x.clone()[1:])),
        lambda: onepass.rms_norm(x, out=freed(x.clone())),
        lambda: onepass.QuantizedLinear(freed(x.clone())),
        lambda: torch.ops.onepass.rms_norm(x, freed(torch.ones(8))),
    ):
        with pytest.raises((ValueError, RuntimeError), match=r"storage (holds|of size)"):
            call()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_export_to_onnx(dynamo, tmp_path):
    model, x = gemma_parts(), torch.randn(3, 2, 8)
    fuse(model)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    y = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": (1 - x).numpy()})[0]
    assert_close(torch.from_numpy(y), model(1 - x)[0])


def test_a_fused_lstm_compiles_whole_on_another_thread():
    model, x, results = nn.Sequential(nn.LSTM(4, 6)), torch.randn(3, 2, 4), []
    fuse(model.requires_grad_(False))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    thread = threading.Thread(target=lambda: results.append(compiled(x)))
    thread.start()
    thread.join()
    assert_close(results, [model(x)])


@pytest.mark.filterwarnings("ignore")
def test_torch_ao_quantizes_a_fused_lstm_or_is_told_why_not():
    model = nn.Sequential(nn.LSTM(4, 4))
    fuse(model)
    with pytest.warns(UserWarning, match="does not know a fused LSTM by its class"):
        torch.ao.quantization.quantize_dynamic(model)
    by_name = torch.ao.quantization.quantize_dynamic(model, {"0"})
    assert type(by_name[0]) is type(quantized(nn.LSTM(4, 4)))
    assert type(model[0]) is onepass.torch.nn.LSTM


def test_a_forward_that_a_wrapper_left_behind():
    for module in gemma_parts():
        x = torch.randn(3, 2, 8)
        expected = module(x)
        for step in (fuse, unfuse, fuse):
            module.forward = module.forward
            step(module)
            with kernel_calls() as calls:
                assert_close(module(x), expected)
            assert len(calls) == (step is fuse)


def test_modules_that_hold_their_parent():
    model, x = gemma_parts(), torch.randn(3, 2, 8)
    expected = model(x)
    for child in model:
        child.parent = model
    model[1].act_fn.block = model[1]
    assert len(fuse(model).fused) == 3
    with kernel_calls() as calls:
        assert_close(model(x), expected)
    assert calls == ["rms_norm", "gated_activation", "lstm"]
