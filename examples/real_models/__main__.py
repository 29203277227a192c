"""Runs pretrained models on onepass, and compares them with the stock models.

    pip install '.[examples]'
    python examples/real_models [--only MODEL] [--text FILE] [--speech FILE]

The first run downloads the models from Hugging Face.
"""

import argparse
from pathlib import Path

import torch
import transformers

import flan_t5
import minilm
import silero
import wav2vec2
from speech import read_speech, speak
from text import read_sentences

TEXT_MODELS = {"flan-t5": flan_t5.run, "minilm": minilm.run}
SPEECH_MODELS = {"wav2vec2": wav2vec2.run, "silero-vad": silero.run}

# The opening sentences of four novels in the public domain.
SENTENCES = [
    (
        "It is a truth universally acknowledged, that a single man in possession of a good "
        "fortune, must be in want of a wife."
    ),
    (
        "Alice was beginning to get very tired of sitting by her sister on the bank, and of "
        "having nothing to do."
    ),
    (
        "It was the best of times, it was the worst of times, it was the age of wisdom, it was "
        "the age of foolishness."
    ),
    (
        "You will rejoice to hear that no disaster has accompanied the commencement of an "
        "enterprise which you have regarded with such evil forebodings."
    ),
]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="a text file with one sentence a line")
    parser.add_argument(
        "--speech", type=Path, help="a recording (default: espeak-ng reads the first sentence)"
    )
    parser.add_argument("--only", choices=[*TEXT_MODELS, *SPEECH_MODELS], action="append")
    options = parser.parse_args()
    names = options.only or [*TEXT_MODELS, *SPEECH_MODELS]
    try:
        sentences = read_sentences(options.text) if options.text else SENTENCES
        if any(name in SPEECH_MODELS for name in names):
            speech = read_speech(options.speech) if options.speech else speak(sentences[0])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.inference_mode():
        agreed = [
            TEXT_MODELS[name](sentences) if name in TEXT_MODELS else SPEECH_MODELS[name](speech)
            for name in names
        ]
    if not all(agreed):
        raise SystemExit("a model disagrees with the stock one")


if __name__ == "__main__":
    main()
