"""Attention nodes, and encoders that run on their real tokens alone."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onepass.onnx
from architectures import IS_OLDER
from onepass._cli import main
from onnx_encoders import INPUTS, MASK, REAL, exported, is_packed, node_counts
from onnx_graphs import ATTENTION, CONSTANTS, PADDING, batch, graph
from onnx_helpers import IS_OLDER_RUNTIME, relative_error, session

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "export",
    [
        ("Bert", "eager", 11),
        ("Bert", "sdpa"),
        ("Bert", "eager", 17, False, "hidden_states"),
        ("Roberta",),
        ("DistilBert",),
        ("MPNet",),
        ("T5Encoder",),
        ("ModernBert", "eager"),
        ("ModernBert", "sdpa"),
        ("ModernBert", "sdpa", 18, True),
        ("NomicBert", "sdpa"),
        ("Gte",),
        ("Qwen3", "sdpa"),
        ("Qwen3", "sdpa", 23, True),
        ("Gemma2",),
        ("GPTNeoX",),
        ("GPT2",),
    ],
    ids=str,
)
def test_an_encoder_under_each_value_of_skip_padding(export):
    if IS_OLDER_RUNTIME and "Qwen3" in export and 23 in export:
        pytest.skip("the reference of the onnx of that time gives NaN")
    model = exported(*export)
    # ONNX Runtime's RotaryEmbedding refuses the one table for a batch that the exporter gives it.
    original = (
        ReferenceEvaluator(model) if 23 in export else session(model, optimize=False, threads=1)
    )
    expected = original.run(None, INPUTS)
    for change, tolerance in ((onepass.onnx.fuse, 1e-5), (onepass.onnx.quantize, 0.04)):
        result, report = change(model, skip_padding=True)
        counts, running = node_counts(result), session(result, threads=1)
        assert is_packed(report), report
        assert (counts["Attention"], counts["Softmax"], counts["Neg"] > 1) == (2, 0, False)
        packed = running.run(None, INPUTS)
        for found, right in zip(packed, expected, strict=True):
            assert relative_error(found[REAL], right[REAL]) < tolerance
            assert not found[~REAL].any()
        assert not running.run(None, INPUTS | {"mask": MASK * 0})[0].any()
    assert counts["QuantizedLinearGroup"] == 2
    alone = running.run(None, {name: array[1:2, :4] for name, array in INPUTS.items()})[0]
    assert np.array_equal(alone[0], packed[0][1, :4])
    result, report = onepass.onnx.quantize(model)
    assert "skip_padding=True" in str(report)
    for kind in ("AddLayerNormDynamicQuant", "AddRmsNormDynamicQuant"):
        assert IS_OLDER or counts[kind] == node_counts(result)[kind]
    for found, right, same in zip(
        session(result, threads=1).run(None, INPUTS), expected, packed, strict=True
    ):
        assert relative_error(found[~REAL], right[~REAL]) < tolerance
        # That export's first norm is fused in another way when the padding is computed.
        assert (IS_OLDER and 11 in export) or np.array_equal(found[REAL], same[REAL])


def test_returned_attention_weights_are_kept():
    model = exported("Bert", "eager", 17, False, "attentions")
    result, report = onepass.onnx.fuse(model, skip_padding=True)
    assert "also used elsewhere" in next(e.detail for e in report.skipped if e.kind == "Attention")
    for found, right in zip(*(session(m).run(None, INPUTS) for m in (result, model)), strict=True):
        assert relative_error(found, right) < 1e-5


def test_answers_never_move_into_the_padding():
    model = exported("DistilBertForQuestionAnswering", extra="end_logits")
    found, expected = (
        session(m).run(None, INPUTS) for m in (onepass.onnx.quantize(model)[0], model)
    )
    for logits, right in zip(found, expected, strict=True):
        assert relative_error(logits[~REAL], right[~REAL]) < 0.04
    result, report = onepass.onnx.quantize(model, skip_padding=True)
    assert is_packed(report)
    for logits, whole in zip(session(result, threads=1).run(None, INPUTS), found, strict=True):
        assert np.array_equal(logits, whole * REAL)


@pytest.mark.parametrize("skip_padding", [None, True])
def test_siglip_pools_its_last_position_though_that_is_padding(skip_padding):
    model = exported("SiglipText", "sdpa", extra="pooler_output")
    if not skip_padding:
        model = onnx.ModelProto.FromString(model.SerializeToString())
        del model.graph.output[0]
    result, report = onepass.onnx.quantize(model, skip_padding=skip_padding)
    assert is_packed(report)
    found, expected = (session(each).run(None, INPUTS) for each in (result, model))
    assert max(map(relative_error, found[-1], expected[-1])) < 0.04
    assert not skip_padding or not found[0][~REAL].any()


def test_the_parts_of_a_joined_weight_are_one_layer():
    model = exported("ModernBert", "sdpa")
    result, report = onepass.onnx.quantize(model, calibration=[INPUTS], skip_padding=True)
    assert len(report.quantized) == 9
    found, expected = (session(each).run(None, INPUTS)[0] for each in (result, model))
    assert relative_error(found[REAL], expected[REAL]) < 0.03
    joined = [node.output[0] for node in model.graph.node if node.name.endswith("Wqkv/MatMul")]
    result, report = onepass.onnx.quantize(model, skip=joined, skip_padding=True)
    # An older Transformers also makes its two tables of angles with a MatMul.
    assert (len(report.quantized), node_counts(result)["MatMul"]) == (7, 4 if IS_OLDER else 2)


@pytest.mark.parametrize(
    ("command", "is_skipped"),
    [
        ("quantize", False),
        ("quantize --keep-padding", False),
        ("quantize --skip-padding", True),
        ("fuse --skip-padding", True),
    ],
)
def test_the_commands(command, is_skipped, tmp_path, capsys):
    onnx.save(exported("Bert", "sdpa"), tmp_path / "in.onnx")
    np.savez(tmp_path / "inputs.npz", **INPUTS)
    files = [f"{tmp_path}/{name}" for name in ("in.onnx", "out.onnx", "inputs.npz")]
    assert not main([*command.split(), *files[:2], "--check", "--inputs", files[2]])
    printed = capsys.readouterr().out
    assert ("on the real tokens alone" in printed) == is_skipped
    assert ("--skip-padding" in printed) == (command == "quantize")
    (found,) = session(onnx.load(files[1])).run(None, INPUTS)
    assert found[~REAL].any() != is_skipped


@pytest.mark.parametrize("form", ["Attention", "MultiHeadAttention", "QAttention"])
def test_a_file_that_onnx_runtime_has_optimized(form):
    mask = "mask32 = Cast<to=6>(mask)"
    body = {
        "Attention": "a = com.microsoft.Attention<num_heads=4>(x, joined, biases, mask32)",
        "MultiHeadAttention": """q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
            a = com.microsoft.MultiHeadAttention<num_heads=4>(q, k, v, biases, mask32)""",
        "QAttention": """rows, scale, offset = DynamicQuantizeLinear(x)
            a = com.microsoft.QAttention<num_heads=4>(
                rows, bytes, biases, scale, step, mask32, offset)""",
    }[form]
    rest = """o = MatMul(a, wo) n = com.microsoft.SkipLayerNormalization(o, x, gamma, beta, beta)
        up = MatMul(n, wq) g = com.microsoft.BiasGelu(up, beta) h = MatMul(g, wk)"""
    weights = np.round(CONSTANTS["joined"] * 40).astype(np.int8)
    model, inputs = graph(f"{mask} {body} {rest}", "h", bytes=weights, step=1 / 40), batch(9)
    result, report = onepass.onnx.quantize(model, skip_padding=True)
    counts, real = node_counts(result), inputs["mask"] == 1
    assert is_packed(report)
    assert (counts["QuantizedLinearGroup"], counts["QuantizedMLP"]) == (1, 1)
    assert "com.microsoft" not in {node.domain for node in result.graph.node}
    found, expected = (session(each).run(None, inputs)[0] for each in (result, model))
    assert relative_error(found[real], expected[real]) < 0.04


def test_fuse_leaves_the_padding_that_enters_a_scale():
    body = f"""{PADDING} {ATTENTION} h = com.microsoft.DynamicQuantizeMatMul(attended, bytes, half)
        y = Gather<axis=1>(h, i0)"""
    model = graph(body, "y", bytes=np.eye(16, dtype=np.int8))
    assert not is_packed(onepass.onnx.fuse(model, skip_padding=None)[1])
    assert is_packed(onepass.onnx.quantize(model)[1])
