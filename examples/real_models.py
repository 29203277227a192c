"""Runs pretrained models on onepass's kernels, and compares them with the stock models.

    pip install '.[examples]'
    python examples/real_models.py [--text FILE]

The first run downloads the models from Hugging Face.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import onepass

# The opening sentences of four novels in the public domain.
SENTENCES = [
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a wife.",
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing to do.",
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of foolishness.",
    "You will rejoice to hear that no disaster has accompanied the commencement of an enterprise which you have regarded with such evil forebodings.",
]
ROUNDS = 5


class Stopwatch:
    """Adds up the time spent in the functions that it wraps."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **options)
        self.seconds += time.perf_counter() - start
        return result


class Side(NamedTuple):
    """One model, with the clock of its operators."""

    model: Any
    clock: Stopwatch


def compare(stock: Side, ours: Side, run: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Runs both models in turn, prints the median times, and returns their results."""
    results = run(stock.model), run(ours.model)
    inside: tuple[list[float], ...] = ([], [])
    whole: tuple[list[float], ...] = ([], [])
    for _ in range(ROUNDS):
        for index, side in enumerate((stock, ours)):
            side.clock.seconds, total = 0.0, Stopwatch()
            total(run, side.model)
            inside[index].append(side.clock.seconds)
            whole[index].append(total.seconds)
    for label, times in (("in these operators", inside), ("whole model", whole)):
        before, after = (1e3 * statistics.median(samples) for samples in times)
        print(
            f"  {label:19} stock {before:7.2f} ms, onepass {after:7.2f} ms ({before / after:.2f}x)"
        )
    return results


def load(kind: Any, name: str) -> Side:
    return Side(kind.from_pretrained(name, dtype=torch.float32).eval(), Stopwatch())


def rewire_t5(side: Side, *, fused: bool, residuals: list[Any] | None = None) -> None:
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


def flan_t5(sentences: Sequence[str]) -> bool:
    name = "google/flan-t5-small"
    print(f"{name}: add + RMSNorm, GeGLU")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [f"Translate to German: {sentence}" for sentence in sentences]
    batch = tokenizer(prompts, return_tensors="pt", padding=True, truncation=True)

    def generate(model: Any) -> Any:
        return model.generate(**batch, max_new_tokens=40, do_sample=False)

    stock, ours, probe = (load(transformers.AutoModelForSeq2SeqLM, name) for _ in range(3))
    untouched = generate(stock.model)
    rewire_t5(stock, fused=False)
    rewire_t5(ours, fused=True)
    _, tokens = compare(stock, ours, generate)
    same = torch.equal(tokens, untouched)
    print(f"  {tokens.numel()} tokens, {'all the same' if same else 'DIFFERENT'}")
    print(f"  first output: {tokenizer.decode(tokens[0], skip_special_tokens=True)}")

    residuals: list[Any] = []
    rewire_t5(probe, fused=True, residuals=residuals)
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
        print(
            f"    {dst_type:14} relative error {statistics.mean(errors):6.2%}, worst layer {max(errors):6.2%}"
        )


def rewire_bert(side: Side, *, fused: bool) -> None:
    """Times BERT's LayerNorms with the adds before them; `fused` swaps them."""

    def add_norm(block: Any) -> Callable[[Any, Any], Any]:
        norm = block.LayerNorm

        def stock(update: Any, x: Any) -> Any:
            return norm(update + x)

        def ours(update: Any, x: Any) -> Any:
            return onepass.add_layer_norm(
                update, x, norm.weight, norm.bias, epsilon=norm.eps, return_sum=False
            )

        return lambda hidden, x: side.clock(ours if fused else stock, block.dense(hidden), x)

    for layer in side.model.encoder.layer:
        for block in (layer.attention.output, layer.output):
            block.forward = add_norm(block)
    first = side.model.embeddings.LayerNorm
    forward = (
        (lambda x: onepass.layer_norm(x, first.weight, first.bias, epsilon=first.eps))
        if fused
        else first.forward
    )
    first.forward = lambda x: side.clock(forward, x)


def minilm(sentences: Sequence[str]) -> bool:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    print(f"{name}: add + LayerNorm")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(list(sentences), return_tensors="pt", padding=True, truncation=True)
    mask = batch["attention_mask"][..., None]

    def embed(model: Any) -> Any:
        return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    stock, ours = (load(transformers.AutoModel, name) for _ in range(2))
    untouched = embed(stock.model)
    rewire_bert(stock, fused=False)
    rewire_bert(ours, fused=True)
    difference = float((compare(stock, ours, embed)[1] - untouched).abs().max())
    print(f"  embeddings differ by at most {difference:.1e}")
    return difference <= 1e-4


def read_sentences(path: Path) -> list[str]:
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    sentences = [line.strip() for line in text.splitlines() if line.strip()]
    if not sentences:
        raise ValueError("it holds no text")
    return sentences


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 or UTF-16 file with one sentence a line")
    options = parser.parse_args()
    try:
        sentences = read_sentences(options.text) if options.text else SENTENCES
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {options.text} as UTF-8 or UTF-16 text: {error}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.inference_mode():
        agreed = [flan_t5(sentences), minilm(sentences)]
    if not all(agreed):
        raise SystemExit("a model disagrees with the stock one")


if __name__ == "__main__":
    main()
