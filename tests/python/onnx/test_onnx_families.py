"""onepass.onnx.quantize on a tiny random model of each family, as the exporters write it."""

import collections
import functools
import io
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers as hf
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import onepass.onnx
from architectures import IS_OLDER
from onnx_helpers import relative_error, session

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
EAGER = {"attn_implementation": "eager"}
TEXT = {"vocab_size": 50, "use_cache": False, **EAGER}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
WHISPER = {"num_mel_bins": 4, "d_model": 32, "max_source_positions": 6} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
TOKENS = dict.fromkeys(
    ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0
)
WORDS = "input_ids attention_mask"
FAMILIES = {
    "bert": (lambda: hf.BertModel(hf.BertConfig(**TEXT, **SIZES)), WORDS),
    "vit": (
        lambda: hf.ViTModel(hf.ViTConfig(image_size=8, patch_size=4, **SIZES, **EAGER)),
        "pixel_values",
    ),
    "llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **TEXT, **SIZES)),
        WORDS,
    ),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, **TEXT)),
        WORDS,
    ),
    "t5": (
        lambda: hf.T5Model(hf.T5Config(feed_forward_proj="gated-gelu", **T5, **TEXT)),
        "input_ids decoder_input_ids",
    ),
    "whisper": (
        lambda: hf.WhisperModel(hf.WhisperConfig(**WHISPER, **TOKENS, **TEXT)),
        "input_features decoder_input_ids decoder_attention_mask",
    ),
}
# Layers and tables in int8; and norms that quantize, groups, single layers and MLPs.
EXPECTED = {
    "bert": (8, 2, 1, 1, 1),
    "vit": (6, 2, 1, 1, 1),
    "llama": (9, 3, 1, 2, 1),
    "gpt2": (7, 2, 1, 2, 1),
    "t5": (20, 6, 3, 4, 2),
    "whisper": (18, 6, 3, 4, 2),
}


class First(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *arrays):
        return self.model(**dict(zip(self.names, arrays, strict=True)))[0]


def inputs_of(family, batch=2, length=7):
    random = np.random.default_rng(batch)
    shapes = {"pixel_values": (batch, 3, 8, 8), "input_features": (batch, 4, 12)}
    return {
        name: random.standard_normal(shapes[name], np.float32)
        if name in shapes
        else random.integers(1, 2 if "mask" in name else 50, (batch, length))
        for name in FAMILIES[family][1].split()
    }


@functools.cache
def exported(family, opset=17, dynamo=False):
    """With the module. Its weights are large enough for every layer to matter."""
    torch.manual_seed(0)
    inputs = inputs_of(family)
    module = First(FAMILIES[family][0](), list(inputs)).eval()
    for parameter in module.parameters():
        parameter.data += (
            0.1 * torch.randn_like(parameter) * (family != "t5" or parameter.ndim == 1)
        )
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    axes = {name: {0: "B", 1: "T"} if a.ndim == 2 else {0: "B"} for name, a in inputs.items()}
    options = {"opset_version": opset, "input_names": list(inputs), "dynamo": dynamo}
    if dynamo:
        shapes = (tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes.values()),)
        program = torch.onnx.export(
            module, arguments, dynamic_shapes=shapes, verbose=False, **options
        )
        return program.model_proto, module
    torch.onnx.export(module, arguments, file := io.BytesIO(), dynamic_axes=axes, **options)
    return onnx.load_model_from_string(file.getvalue()), module


def check(family, model, module, **options):
    quantized, report = onepass.onnx.quantize(model, **options)
    count = collections.Counter(node.op_type for node in quantized.graph.node)
    norms = count["AddLayerNormDynamicQuant"] + count["AddRmsNormDynamicQuant"]
    kinds = ("QuantizedLinearGroup", "QuantizedLinear", "QuantizedMLP")
    assert report.int8_share > 0.5
    if not IS_OLDER:  # Its graphs have other nodes.
        assert (len(report.quantized), norms, *(count[kind] for kind in kinds)) == EXPECTED[family]
        assert {entry.kind for entry in report.left_in_float} <= {"Gather", "Conv"}
    inputs = inputs_of(family, 3, 5)
    with torch.no_grad():
        expected = module(*map(torch.from_numpy, inputs.values())).numpy()
    running = session(quantized)
    for given in running.get_inputs():
        if given.type == "tensor(float16)":
            inputs[given.name] = inputs[given.name].astype(np.float16)
    assert relative_error(running.run(None, inputs)[0], expected) < 0.03
    return quantized


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    model, module = exported(family)
    check(family, model, module)
    check(family, model, module, calibration=[inputs_of(family, 8)])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float16(family):
    model, module = exported(family)
    check(
        family,
        convert_float_to_float16(onnx.ModelProto.FromString(model.SerializeToString())),
        module,
    )


@pytest.mark.parametrize(("family", "per_channel"), [("bert", False), ("llama", True)])
def test_a_file_that_onnx_runtime_quantized_is_converted(family, per_channel, tmp_path):
    model, module = exported(family)
    onnx.save(model, tmp_path / "in.onnx")
    logging.disable(logging.WARNING)
    try:
        options = {"per_channel": per_channel, "op_types_to_quantize": ["MatMul"]}
        quantize_dynamic(tmp_path / "in.onnx", tmp_path / "ort.onnx", **options)
    finally:
        logging.disable(logging.NOTSET)
    kinds = {node.op_type for node in check(family, tmp_path / "ort.onnx", module).graph.node}
    assert not kinds & {"DynamicQuantizeLinear", "MatMulInteger"}


def test_opset_11():
    check("bert", *exported("bert", 11))


def test_the_newer_exporter_and_the_names_of_its_modules():
    model, module = exported("gpt2", 18, dynamo=True)
    check("gpt2", model, module)
    _, report = onepass.onnx.quantize(model, skip=["*.h.0.mlp"])
    assert [entry.kind for entry in report.left_in_float].count("Gemm") == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_onnx_runtime_still_simplifies_what_is_around_our_nodes(family, tmp_path):
    def leftovers(model):
        options = onepass.onnx.session_options()
        options.optimized_model_filepath, options.log_severity_level = f"{tmp_path}/out.onnx", 4
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        nodes = onnx.load(tmp_path / "out.onnx").graph.node
        return collections.Counter(node.op_type for node in nodes if node.domain != "ai.onepass")

    model, _ = exported(family)
    int8, report = onepass.onnx.quantize(model, skip_padding=False)
    # A table is read twice, for its rows and for their scales.
    scales = collections.Counter(entry.kind for entry in report.quantized if entry.kind == "Gather")
    extra = leftovers(int8) - leftovers(model) - scales
    assert extra.keys() <= ({"Gather"} if IS_OLDER else set())
