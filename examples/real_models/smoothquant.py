"""What the quantizing operator is for: SmolLM2 with int8 weights and activations.

A few channels of a language model's activations are far larger than the rest, and would take the
whole int8 range. SmoothQuant divides each channel by a factor, and multiplies the weights by it.

    python examples/real_models/smoothquant.py [--text FILE]
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional

import onepass
from text import read_sentences
from timing import Stopwatch, load
from workloads import TEXT

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, CALIBRATION_WINDOWS, TEST_WINDOWS, NEW_TOKENS = 256, 4, 8, 32


class Projection:
    """Linear layers that share an input. In float32 it records that input's peaks."""

    def __init__(self, *layers: Any) -> None:
        self.weight = torch.cat([layer.weight for layer in layers])
        self.peaks = torch.zeros(self.weight.shape[1])
        self.calibrating = False
        self.packed: onepass.QuantizedLinear | None = None
        self.smooth: Any = None

    def quantize(self, alpha: float | None) -> None:
        """`alpha` is the share of the difficulty that moves to the weights; None moves none."""
        weight, self.smooth = self.weight, None
        if alpha is not None:
            weight_peaks = weight.abs().amax(0).clamp(min=1e-5)
            self.smooth = weight_peaks ** (1 - alpha) / self.peaks.clamp(min=1e-5) ** alpha
            weight = weight / self.smooth
        self.packed = onepass.QuantizedLinear(weight)

    def __call__(self, x: Any) -> Any:
        if self.packed is not None:
            return self.packed(*onepass.dynamic_quant(x, smooth_scale=self.smooth))
        if self.calibrating:
            self.peaks = torch.maximum(self.peaks, x.abs().amax(0))
        return functional.linear(x, self.weight)

    def after_norm(self, stream: Any, update: Any, norm: Any) -> tuple[Any, Any]:
        """Adds to the residual stream, and returns the projection of its norm, and the stream."""
        if self.packed is None:
            y, stream = onepass.add_rms_norm(
                stream, update, norm.weight, epsilon=norm.variance_epsilon
            )
            return self(y), stream
        result = onepass.add_rms_norm_dynamic_quant(
            stream,
            update,
            norm.weight,
            smooth_scale1=self.smooth,
            epsilon=norm.variance_epsilon,
            output_mask=(True, False, False, False),
        )
        return self.packed(result.y1, result.scale1), result.x


class Decoder:
    """A Llama-like model for one sequence."""

    def __init__(self, model: Any) -> None:
        self.body, self.config, self.head = model.model, model.config, Projection(model.lm_head)
        self.layers = [
            (
                Projection(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                Projection(layer.self_attn.o_proj),
                Projection(layer.mlp.gate_proj, layer.mlp.up_proj),
                Projection(layer.mlp.down_proj),
            )
            for layer in self.body.layers
        ]
        self.projections = [self.head, *(one for layer in self.layers for one in layer)]

    def attend(self, qkv: Any, rotation: Any, cache: list[Any]) -> Any:
        queries, pairs = self.config.num_attention_heads, self.config.num_key_value_heads
        qk, v = qkv.unflatten(1, (queries + 2 * pairs, -1)).transpose(0, 1).split(queries + pairs)
        low, high = qk.chunk(2, -1)
        q, k = (qk * rotation[0] + torch.cat([-high, low], -1) * rotation[1]).split(queries)
        is_prompt = not cache
        cache[:] = (
            (k, v) if is_prompt else (torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1))
        )
        mixed = functional.scaled_dot_product_attention(
            q[None], cache[0][None], cache[1][None], is_causal=is_prompt, enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1)

    def __call__(self, ids: Any, caches: list[list[Any]] | None = None) -> Any:
        """The logits of a whole prompt, or of one more token."""
        caches = caches or [[] for _ in self.layers]
        start = caches[0][0].shape[1] if caches[0] else 0
        update = self.body.embed_tokens(ids)
        stream = torch.zeros_like(update)
        rotation = self.body.rotary_emb(update, start + torch.arange(len(ids))[None])
        for (qkv, out, gate_up, down), layer, cache in zip(
            self.layers, self.body.layers, caches, strict=True
        ):
            heads, stream = qkv.after_norm(stream, update, layer.input_layernorm)
            update = out(self.attend(heads, rotation, cache))
            both, stream = gate_up.after_norm(stream, update, layer.post_attention_layernorm)
            update = down(onepass.gated_activation(both, activation="silu"))
        return self.head.after_norm(stream, update, self.body.norm)[0]


def perplexity(logits_of: Any, windows: Any) -> float:
    losses = [functional.cross_entropy(logits_of(ids)[:-1], ids[1:]) for ids in windows]
    return float(torch.stack(losses).mean().exp())


def measure(label: str, decoder: Decoder, windows: Any) -> None:
    reading, writing = [], []
    for ids in windows[:5]:
        caches: list[list[Any]] = [[] for _ in decoder.layers]
        prompt, generation = Stopwatch(), Stopwatch()
        logits = prompt(decoder, ids, caches)
        for _ in range(NEW_TOKENS):
            logits = generation(decoder, logits[-1:].argmax(-1), caches)
        reading.append(WINDOW / prompt.seconds)
        writing.append(NEW_TOKENS / generation.seconds)
    speeds = " | ".join(f"{statistics.median(samples):.0f}" for samples in (reading, writing))
    print(f"| {label} | {perplexity(decoder, windows):.2f} | {speeds} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's reference manual")
    path = parser.parse_args().text
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    needed = WINDOW * (CALIBRATION_WINDOWS + TEST_WINDOWS)
    try:
        text = " ".join(read_sentences(path)) if path else TEXT
    except (OSError, ValueError) as error:
        parser.error(str(error))
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text[: 20 * needed]).input_ids
    if len(ids) < needed:
        parser.error(f"the text must have {needed} tokens, got {len(ids)}")
    windows = torch.tensor(ids[:needed]).reshape(-1, WINDOW)
    calibration, test = windows[:CALIBRATION_WINDOWS], windows[CALIBRATION_WINDOWS:]

    model = load(transformers.AutoModelForCausalLM, NAME)
    print(
        f"Transformers' own perplexity: {perplexity(lambda x: model(x[None]).logits[0], test):.2f}"
    )
    print("| Form | Perplexity | Prompt tokens a second | New tokens a second |")
    decoder = Decoder(model)
    measure("float32", decoder, test)
    for projection in decoder.projections:
        projection.calibrating = True
    for window in calibration:
        decoder(window)
    for label, alpha in (("int8", None), ("int8, smoothed", 0.5)):
        for projection in decoder.projections:
            projection.quantize(alpha)
        measure(label, decoder, test)


if __name__ == "__main__":
    with torch.no_grad():
        main()
