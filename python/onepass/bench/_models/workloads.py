"""What a pretrained model is timed on, and how its error is measured."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

from onepass.bench._models import data
from onepass.bench._models.texts import TextJob, text_job

Inputs = dict[str, Any]
"""NumPy arrays by name."""
NEW_TOKENS = 32
_LONG_CONTEXT = 2000


class Case(NamedTuple):
    name: str
    inputs: Inputs
    generates: bool = False
    job: TextJob | None = None
    beams: int = 1
    resumes: bool = False
    """Whether its prompt, but for the last token, is in the cache before the clock starts."""


class Metric(NamedTuple):
    name: str
    errors: Callable[[Any, Any, Inputs], Any]
    """Of each sentence, image or token, from the float result, another and the inputs."""
    limit: float
    """Past this, a result is wrong and not merely rounded."""


@dataclass
class Workload:
    name: str
    model: Any
    """A float32 module, or the path of an ONNX file."""
    metric: Metric
    cases: list[Case]
    samples: list[Inputs]
    calibration: list[Inputs]
    """It shares nothing with the samples."""
    weights: str = "int8"
    """Ours. The peers' 4-bit files take part only beside int4."""


def _cosine_distances(a: Any, b: Any) -> Any:
    return 1 - (a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1))


def _embedding_errors(exact: Any, found: Any, inputs: Inputs) -> Any:
    mask = inputs.get("attention_mask", np.ones(exact.shape[:2]))
    # A peer may leave out the padding at the end.
    a, b = ((y * mask[:, : y.shape[1], None].astype(np.float64)).sum(1) for y in (exact, found))
    return _cosine_distances(a, b)


def _divergences(exact: Any, found: Any, _inputs: Inputs) -> Any:
    p, q = (torch.tensor(y).double().log_softmax(-1) for y in (exact, found))
    return (p.exp() * (p - q)).sum(-1).numpy()


EMBEDDING = Metric("1 - cosine", _embedding_errors, 0.01)
SCORE = Metric("score difference", lambda a, b, _: np.abs(a - b), 0.5)
DIVERGENCE = Metric("KL divergence", _divergences, 0.1)


def _tokens(tokenizer: Any, *texts: list[str], length: int) -> Inputs:
    options = {"padding": len(texts[0]) > 1 and "max_length", "truncation": True}
    return dict(tokenizer(*texts, max_length=length, return_tensors="np", **options))


def _encoder(name: str, model: Any, tokenizer: Any, metric: Metric, *, pairs: bool) -> Workload:
    lines = data.sentences()
    long = data.passages(lines, 160)

    def batch(texts: list[str], length: int = 128) -> Inputs:
        queries = [" ".join(text.split()[2:8]) for text in texts]
        # Half of the queries come from their own text.
        queries[::2] = queries[::2][::-1]
        return _tokens(tokenizer, *([queries] if pairs else []), texts, length=length)

    batches = [batch(lines[start : start + 32]) for start in range(0, 160, 32)]
    cases = [
        Case("short", batch(long[:1], 16)),
        Case("full", batch(long[:8])),
        Case("ragged", batches[0]),
    ]
    if metric is not DIVERGENCE and (job := text_job(name, tokenizer, pairs=pairs)):
        cases.append(Case(job.name, {}, job=job))
    return Workload(name, model, metric, cases, batches[:3], batches[3:])


def _language_model(name: str, model: Any, tokenizer: Any) -> Workload:
    texts = data.passages(data.sentences(), 300)[:12]
    prompts = [_tokens(tokenizer, [text], length=256) for text in texts]
    start = _tokens(tokenizer, texts[:1], length=16)
    room = getattr(model.config, "max_position_embeddings", 2 * _LONG_CONTEXT) - NEW_TOKENS
    long = _tokens(tokenizer, [" ".join(texts)], length=min(_LONG_CONTEXT, room))
    cases = [Case("prompt", prompts[0])]
    cases += [
        Case(f"after {given['input_ids'].size}", given, generates=True, resumes=True)
        for given in (start, long)
    ]
    cases.append(Case("4 beams", start, generates=True, beams=4))
    return Workload(name, model, DIVERGENCE, cases, prompts[:8], prompts[8:])


def _sequence_to_sequence(name: str, model: Any, inputs: list[Inputs], beams: Case) -> Workload:
    """The error is measured along the float model's own output."""
    forced = []
    for given in inputs:
        tensors = {key: torch.from_numpy(array) for key, array in given.items()}
        output = model.generate(**tensors, max_new_tokens=32, return_dict_in_generate=True)
        forced.append(given | {"decoder_input_ids": output.sequences[:, :-1].numpy()})
    cases = [Case("generate", inputs[0], generates=True), beams]
    return Workload(name, model, DIVERGENCE, cases, forced[:6], forced[6:])


def _pretrained(name: str) -> Workload:
    config = transformers.AutoConfig.from_pretrained(name)
    declared = (config.architectures or [""])[0]
    is_scorer = declared.endswith("ForSequenceClassification")
    has_head = is_scorer or declared.endswith(
        (
            "ForCausalLM",
            "ForCTC",
            "LMHeadModel",
            "ForConditionalGeneration",
            "ForImageClassification",
        )
    )
    kind = getattr(transformers, declared) if has_head else transformers.AutoModel
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    reads = model.main_input_name
    if reads == "pixel_values" and not config.is_encoder_decoder:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        inputs = [dict(processor(image, return_tensors="np")) for image in data.images(12)]
        metric = DIVERGENCE if has_head else EMBEDDING
        return Workload(name, model, metric, [Case("full", inputs[0])], inputs[:8], inputs[8:])
    if reads in ("input_features", "input_values") and has_head:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        rate = extractor.sampling_rate
        sounds = [data.speech(text, rate) for text in data.passages(data.sentences(), 30)[:8]]
        inputs = [dict(extractor(s, sampling_rate=rate, return_tensors="np")) for s in sounds]
        if not model.can_generate():
            cases = [Case("transcribe", inputs[0])]
            return Workload(name, model, DIVERGENCE, cases, inputs[:6], inputs[6:])
        if getattr(model.generation_config, "is_multilingual", False):
            # Otherwise it runs its encoder once more, to detect the language.
            model.generation_config.update(
                language="en", task="transcribe", forced_decoder_ids=None
            )
        beams = Case("5 beams", inputs[0], generates=True, beams=5)
        return _sequence_to_sequence(name, model, inputs, beams)
    if reads != "input_ids" or (config.is_encoder_decoder and not model.can_generate()):
        raise ValueError(f"the benchmark has no inputs for {name}, a {type(model).__name__}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if config.is_encoder_decoder:
        texts = [f"Translate to German: {text}" for text in data.passages(data.sentences(), 120)]
        inputs = [_tokens(tokenizer, [text], length=128) for text in texts[:8]]
        lines = [f"Translate to German: {text}" for text in data.sentences()[:8]]
        batch = dict(tokenizer(lines, padding=True, return_tensors="np"))
        beams = Case("8 texts with 4 beams", batch, generates=True, beams=4)
        return _sequence_to_sequence(name, model, inputs, beams)
    if model.can_generate():
        return _language_model(name, model, tokenizer)
    is_reranker = is_scorer and config.num_labels == 1
    metric = SCORE if is_reranker else DIVERGENCE if is_scorer else EMBEDDING
    return _encoder(name, model, tokenizer, metric, pairs=is_reranker)


def load(name: str) -> Workload:
    """From a Hugging Face name or folder. `NAME:FILE` is a text encoder's ONNX file in it."""
    if not name.endswith(".onnx"):
        return _pretrained(name)
    source, _, file = name.rpartition(":")
    if not source:
        raise ValueError(f"{name} needs its tokenizer: write NAME:FILE, as in Xenova/x:model.onnx")
    path = Path(source, file) if Path(source).is_dir() else Path(hf_hub_download(source, file))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return _encoder(name, path, tokenizer, EMBEDDING, pairs=False)
