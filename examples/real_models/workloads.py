"""The models and inputs of the two speed tables."""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from torch.nn.utils import rnn

from speech import RATE, speak
from timing import load

TEXT = " ".join(" ".join(topics.values()).split())
"""Python's own reference manual."""


class Workload(NamedTuple):
    label: str
    model: torch.nn.Module
    inputs: tuple[Any, ...]


class Called(torch.nn.Module):
    """A model with tensors as its arguments and one as its result."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call
        self.eval()

    def forward(self, *inputs: Any) -> Any:
        return self.call(self.model, *inputs)


def tokens(name: str, batch: int, length: int) -> Any:
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT[: 10 * batch * length]).input_ids
    return torch.tensor(ids[: batch * length]).reshape(batch, length)


def flan_t5(*, encoder: bool = False) -> Workload:
    name = "google/flan-t5-small"
    model, ids = load(transformers.AutoModelForSeq2SeqLM, name), tokens(name, 4, 128)
    if encoder:
        model.encoder.set_attn_implementation("eager")  # The exporter fails on the default.
        alone = Called(model.encoder, lambda m, x: m(x).last_hidden_state)
        return Workload("flan-t5-small's encoder, 4x128 tokens", alone, (ids,))
    whole = Called(model, lambda m, x, y: m(x, decoder_input_ids=y, use_cache=False).logits)
    return Workload(
        "flan-t5-small, 4x128 tokens in and 4x32 out", whole, (ids, ids[:, :32].clone())
    )


def minilm() -> Workload:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = Called(load(transformers.AutoModel, name), lambda m, x: m(x).last_hidden_state)
    return Workload("all-MiniLM-L6-v2, 8x128 tokens", model, (tokens(name, 8, 128),))


def smollm2() -> Workload:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = load(transformers.AutoModelForCausalLM, name)
    last = Called(model, lambda m, x: m(x, use_cache=False, logits_to_keep=1).logits)
    return Workload("SmolLM2-135M-Instruct, a prompt of 256 tokens", last, (tokens(name, 1, 256),))


def wav2vec2() -> Workload:
    model = load(transformers.AutoModelForCTC, "facebook/wav2vec2-base-960h")
    speech = torch.tensor(speak(TEXT[:200])[: 4 * RATE]).float()[None]
    normalized = (speech - speech.mean()) / speech.std()
    scorer = Called(model, lambda m, x: m(x).logits)
    return Workload("wav2vec2-base-960h, 4 s of speech", scorer, (normalized,))


def vae_decoder() -> Workload:
    """Stable Diffusion's architecture."""
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
    )
    label = "VAE decoder (random weights), a 128x128 image"
    return Workload(label, vae.decoder.eval(), (torch.randn(1, 4, 16, 16),))


def ragged_lstm() -> Workload:
    def call(lstm: Any, x: Any, lengths: Any) -> Any:
        packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return rnn.pad_packed_sequence(lstm(packed)[0])[0]

    torch.manual_seed(0)
    model = Called(torch.nn.LSTM(256, 256, 4, bidirectional=True), call)
    label = "4-layer bidirectional LSTM of 256 (random weights), 16 sequences of 10 to 100 steps"
    return Workload(label, model, (torch.randn(100, 16, 256), torch.randint(10, 101, (16,))))
