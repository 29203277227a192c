"""PyTorch tensors, and agreement with PyTorch's own operators."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import onepass
from helpers import assert_same_bits, normal, run_python
from onepass.bench._peers import to_numpy, to_torch


def test_tensors_give_tensors_with_the_same_bits(dtype):
    x, gamma = normal((3, 5, 64), dtype), normal(64, dtype, 1)
    for dst_type in ("int8", "int4", "float8_e4m3fn", "float8_e5m2", "hifloat8"):
        expected = onepass.add_rms_norm_dynamic_quant(x, x, gamma, dst_type=dst_type)
        result = onepass.add_rms_norm_dynamic_quant(
            to_torch(x), x, to_torch(gamma), dst_type=dst_type
        )
        for tensor, array in zip(result, expected, strict=True):
            if array is not None:
                assert type(tensor) is torch.Tensor
                assert_same_bits(to_numpy(tensor), array)
        restored = onepass.dequantize(result.y1, result.scale1, src_type=dst_type)
        assert_same_bits(
            restored.numpy(), onepass.dequantize(expected.y1, expected.scale1, src_type=dst_type)
        )


@pytest.mark.usefixtures("target")
def test_agreement_with_pytorch(dtype):
    x, gamma, beta = (
        to_torch(normal(shape, dtype, i))
        for i, shape in enumerate([(7, 3, 130), (3, 130), (3, 130)])
    )
    wide, weight, bias = x.double(), gamma.double(), beta.double()
    gate, up = wide.chunk(2, -1)
    for ours, theirs in [
        (
            onepass.layer_norm(x, gamma, beta, axis=1),
            functional.layer_norm(wide, (3, 130), weight, bias),
        ),
        (onepass.rms_norm(x, gamma, axis=1), functional.rms_norm(wide, (3, 130), weight, 1e-6)),
        (onepass.bias_gate_gelu(x), functional.gelu(gate, approximate="tanh") * up),
        (onepass.gated_activation(x, activation="gelu"), functional.gelu(gate) * up),
        (onepass.gated_activation(x, activation="sigmoid", gate="second"), functional.glu(wide)),
    ]:
        torch.testing.assert_close(ours, theirs.to(x.dtype))


def test_views_and_types_of_pytorch():
    x = torch.randn(6, 8, 10).permute(2, 0, 1)[1:, ::2]
    assert torch.equal(onepass.layer_norm(x), onepass.layer_norm(x.contiguous()))
    assert onepass.rms_norm(x, dtype=torch.bfloat16).dtype == torch.bfloat16
    assert onepass.dynamic_quant(x, dst_type=torch.float8_e5m2)[0].dtype == torch.float8_e5m2
    assert onepass.rms_norm(torch.empty(0, 8)).shape == (0, 8)
    assert type(onepass.rms_norm(normal(8), torch.ones(8))) is np.ndarray


def test_a_lazily_negated_view():
    x = torch.randn(4, 8, dtype=torch.complex64).conj().imag
    assert torch.equal(onepass.rms_norm(x), onepass.rms_norm(x.resolve_neg()))


def test_parameters_without_gradients():
    x, gamma = torch.randn(2, 8), torch.nn.Parameter(torch.ones(8))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(
                onepass.rms_norm(x, gamma, out=torch.empty(2, 8)), onepass.rms_norm(x)
            )


def test_out_bumps_the_version_counter():
    weight, saved = torch.ones(8, requires_grad=True), torch.randn(8)
    loss = (weight * saved).sum()
    onepass.rms_norm(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_without_plain_cpu_memory_are_refused():
    x = torch.randn(2, 8)
    for tensor in (x.to("meta"), x.to_sparse(), x.to_mkldnn(), x.double()):
        with pytest.raises((ValueError, TypeError), match=r"^rms_norm: x must"):
            onepass.rms_norm(tensor)
    with pytest.raises(ValueError, match="must not overlap itself"):
        onepass.rms_norm(x, out=torch.empty(8).expand(2, 8))


@pytest.mark.filterwarnings("ignore")
def test_tracing_records_a_call_or_refuses_it():
    trace, x = torch.jit._trace.trace, torch.randn(2, 8)
    traced = trace(lambda x: onepass.rms_norm(x), torch.randn(2, 8))
    assert torch.equal(traced(x), onepass.rms_norm(x))
    with pytest.raises(ValueError, match="results for constants"):
        trace(lambda x: onepass.rms_norm(x, out=x), x)


def test_tensors_follow_pytorchs_thread_count_and_leave_its_threads_their_denormals():
    log = run_python(
        """
        import torch
        x = torch.from_numpy(np.ones((512, 1024), 'float32'))  # PyTorch starts no thread.
        for count in (1, 3):
            torch.set_num_threads(count)
            onepass.rms_norm(x)
        onepass.set_num_threads(2)
        onepass.rms_norm(x)
        assert (torch.full((1 << 22,), 1e-40) * 1.0).view(torch.int32).all()
        """,
        ONEPASS_VERBOSE="1",
    ).stderr
    assert [word for word in log.split() if word.startswith("tasks=")] == [
        "tasks=1",
        "tasks=3",
        "tasks=2",
    ]
