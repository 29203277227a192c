"""flan-t5-small on RMSNorm and GeGLU, and its residual stream quantized."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
import transformers

import onepass
from timing import compare, load


def run(sentences: Sequence[str]) -> bool:
    name = "google/flan-t5-small"
    print(f"{name}: RMSNorm, GeGLU")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [f"Translate to German: {sentence}" for sentence in sentences]
    batch = tokenizer(prompts, return_tensors="pt", padding=True, truncation=True)

    def generate(model: Any) -> Any:
        return model.generate(**batch, max_new_tokens=40, do_sample=False)

    model = load(transformers.AutoModelForSeq2SeqLM, name)
    untouched, tokens = compare(model, generate)
    same = torch.equal(tokens, untouched)
    print(f"  {tokens.numel()} tokens, {'all the same' if same else 'DIFFERENT'}")
    print(f"  first output: {tokenizer.decode(tokens[0], skip_special_tokens=True)}")

    print_quantization_errors(residual_stream(model.encoder, batch))
    return same


def residual_stream(encoder: Any, batch: Any) -> list[Any]:
    """For each layer: the stream, what attention adds to it, and the norm that reads their sum."""
    real = batch["attention_mask"].bool()
    streams, updates = [], []
    for block in encoder.block:
        attention = block.layer[0]
        attention.register_forward_pre_hook(lambda _, args: streams.append(args[0][real]))
        attention.SelfAttention.register_forward_hook(
            lambda *call: updates.append(call[2][0][real])
        )
    encoder(**batch)
    norms = (block.layer[-1].layer_norm for block in encoder.block)
    return list(zip(streams, updates, norms, strict=True))


def print_quantization_errors(residuals: Sequence[Any]) -> None:
    absmax = max(float((x + update).abs().max()) for x, update, _ in residuals)
    print(
        f"  the encoder's residual stream ({len(residuals)} layers, up to {absmax:.0f}), quantized:"
    )
    for dst_type in ("int8", "int4", "float8_e4m3fn", "float8_e5m2", "hifloat8"):
        errors = []
        for x, update, layer in residuals:
            result = onepass.add_rms_norm_dynamic_quant(
                x, update, layer.weight, epsilon=layer.variance_epsilon, dst_type=dst_type
            )
            restored = onepass.dequantize(result.y1, result.scale1, src_type=dst_type)
            exact = torch.rms_norm(
                (x + update).double(), x.shape[-1:], layer.weight.double(), layer.variance_epsilon
            )
            errors.append(float((restored - exact).norm() / exact.norm()))
        mean, worst = statistics.mean(errors), max(errors)
        print(f"    {dst_type:14} relative error {mean:6.2%}, worst layer {worst:6.2%}")
