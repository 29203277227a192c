"""wav2vec2-base-960h on GroupNorm + GELU."""

from typing import Any

import torch
import transformers

from speech import RATE
from timing import compare, load


def run(speech: Any) -> bool:
    name = "facebook/wav2vec2-base-960h"
    print(f"{name}: GroupNorm + GELU, on {len(speech) / RATE:.1f} s of speech")
    processor = transformers.AutoProcessor.from_pretrained(name)
    batch = processor(speech, sampling_rate=RATE, return_tensors="pt")

    def score(model: Any) -> Any:
        return model(**batch).logits

    untouched, logits = compare(load(transformers.AutoModelForCTC, name), score)
    before, after = processor.batch_decode(torch.cat([untouched, logits]).argmax(-1))
    print(f"  logits differ by at most {float((logits - untouched).abs().max()):.1e}")
    print(f"  transcript, {'unchanged' if before == after else 'DIFFERENT'}: {after}")
    return bool(before == after)
