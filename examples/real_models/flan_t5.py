"""flan-t5-small on add + RMSNorm and GeGLU, and its residual stream quantized."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

import onepass
from timing import Side, compare, load


def rewire(side: Side, *, fused: bool, residuals: list[Any] | None = None) -> None:
    """Times T5's RMSNorms, the add before each feed-forward norm, and GeGLU; `fused` swaps them."""
    clock = side.clock

    def norm(layer: Any) -> Callable[[Any], Any]:
        stock = layer.forward
        if not fused:
            return lambda x: clock(stock, x)
        return lambda x: clock(onepass.rms_norm, x, layer.weight, epsilon=layer.variance_epsilon)

    def join(attention: Any, feed_forward: Any) -> None:
        """Moves the residual add from the end of `attention` into `feed_forward`'s norm."""
        inner = getattr(attention, "SelfAttention", None) or attention.EncDecAttention
        layer, mlp, pending = feed_forward.layer_norm, feed_forward.DenseReluDense, []

        def attend(x: Any, *args: Any, **options: Any) -> Any:
            update, *rest = inner(attention.layer_norm(x), *args, **renamed(options))
            pending.append(update)
            return (x, *rest)

        def forward(x: Any) -> Any:
            update = pending.pop()
            if residuals is not None:
                residuals.append((x, update, layer))
            if fused:
                y, x = clock(
                    onepass.add_rms_norm, x, update, layer.weight, epsilon=layer.variance_epsilon
                )
                hidden = clock(
                    onepass.gated_activation, mlp.wi_0(y), up=mlp.wi_1(y), activation="gelu_tanh"
                )
            else:
                x = clock(torch.add, x, update)
                y = layer(x)
                hidden = clock(lambda gate, up: mlp.act(gate) * up, mlp.wi_0(y), mlp.wi_1(y))
            return x + mlp.wo(hidden)

        attention.forward, feed_forward.forward = attend, forward

    def renamed(options: dict[str, Any]) -> dict[str, Any]:
        return {"mask" if key == "attention_mask" else key: value for key, value in options.items()}

    for module in side.model.modules():
        if type(module).__name__ == "T5LayerNorm":
            module.forward = norm(module)
        elif type(module).__name__ == "T5Block":
            join(*module.layer[-2:])


def run(sentences: Sequence[str]) -> bool:
    name = "google/flan-t5-small"
    print(f"{name}: add + RMSNorm, GeGLU")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [f"Translate to German: {sentence}" for sentence in sentences]
    batch = tokenizer(prompts, return_tensors="pt", padding=True, truncation=True)

    def generate(model: Any) -> Any:
        return model.generate(**batch, max_new_tokens=40, do_sample=False)

    stock, ours, probe = (load(transformers.AutoModelForSeq2SeqLM, name) for _ in range(3))
    untouched = generate(stock.model)
    rewire(stock, fused=False)
    rewire(ours, fused=True)
    _, tokens = compare(stock, ours, generate)
    same = torch.equal(tokens, untouched)
    print(f"  {tokens.numel()} tokens, {'all the same' if same else 'DIFFERENT'}")
    print(f"  first output: {tokenizer.decode(tokens[0], skip_special_tokens=True)}")

    residuals: list[Any] = []
    rewire(probe, fused=True, residuals=residuals)
    probe.model.encoder(**batch)
    real = batch["attention_mask"].bool()
    print_quantization_errors([(x[real], update[real], layer) for x, update, layer in residuals])
    return same


def print_quantization_errors(residuals: Sequence[Any]) -> None:
    peak = max(float((x + update).abs().max()) for x, update, _ in residuals)
    print(
        f"  the encoder's residual stream ({len(residuals)} layers, up to {peak:.0f}), quantized:"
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
