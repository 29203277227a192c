"""wav2vec2-base-960h on GroupNorm + GELU."""

from typing import Any

import torch
import transformers

import onepass
from speech import RATE
from timing import Side, compare, load


def rewire(side: Side, *, fused: bool) -> None:
    """Times the first layer's GroupNorm and GELU; `fused` swaps them."""
    layer = side.model.wav2vec2.feature_extractor.conv_layers[0]
    norm = layer.layer_norm

    def stock(x: Any) -> Any:
        return layer.activation(norm(x))

    def ours(x: Any) -> Any:
        return onepass.group_norm(
            x, norm.num_groups, norm.weight, norm.bias, epsilon=norm.eps, activation="gelu", out=x
        )

    layer.forward = lambda x: side.clock(ours if fused else stock, layer.conv(x))


def run(speech: Any) -> bool:
    name = "facebook/wav2vec2-base-960h"
    print(f"{name}: GroupNorm + GELU, on {len(speech) / RATE:.1f} s of speech")
    processor = transformers.AutoProcessor.from_pretrained(name)
    batch = processor(speech, sampling_rate=RATE, return_tensors="pt")

    def score(model: Any) -> Any:
        return model(**batch).logits

    stock, ours = (load(transformers.AutoModelForCTC, name) for _ in range(2))
    untouched = score(stock.model)
    rewire(stock, fused=False)
    rewire(ours, fused=True)
    _, logits = compare(stock, ours, score)
    before, after = processor.batch_decode(torch.cat([untouched, logits]).argmax(-1))
    print(f"  logits differ by at most {float((logits - untouched).abs().max()):.1e}")
    print(f"  transcript, {'unchanged' if before == after else 'DIFFERENT'}: {after}")
    return bool(before == after)
