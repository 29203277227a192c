"""Real text, speech and images that need no download."""

import io
import re
import shutil
import subprocess
import wave
from pydoc_data import topics
from typing import Any

import numpy as np


def sentences() -> list[str]:
    """The prose of Python's reference manual, in order and without repeats."""
    paragraphs = "\n\n".join(text for _, text in sorted(topics.topics.items())).split("\n\n")
    prose = (" ".join(p.split()) for p in paragraphs if p[:1].isupper() and "==" not in p)
    parts = (part for text in prose for part in re.split(r"(?<=\.) (?=[A-Z])", text))
    return list(dict.fromkeys(s for s in parts if s.endswith(".") and len(s.split()) > 5))


def passages(lines: list[str], words: int) -> list[str]:
    """Runs of the text, each of so many words."""
    text = " ".join(lines).split()
    return [" ".join(text[i : i + words]) for i in range(0, len(text) - words, words)]


def speech(text: str, rate: int) -> Any:
    import scipy.signal

    if not shutil.which("espeak-ng"):
        raise ValueError("a speech model needs espeak-ng, which reads the text aloud")
    sound = subprocess.check_output(["espeak-ng", "--stdout", "-s", "150"], input=text.encode())
    with wave.open(io.BytesIO(sound)) as file:
        samples = np.frombuffer(file.readframes(len(sound)), np.int16) / 2**15
        return scipy.signal.resample_poly(samples, rate, file.getframerate())


def images(count: int) -> list[Any]:
    """Seeded crops of the public-domain photograph that Matplotlib ships."""
    from matplotlib import cbook
    from PIL import Image

    photograph = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    corners = np.random.default_rng(0).integers(0, 200, (count, 2)).tolist()
    return [photograph.crop((x, y, x + 300, y + 300)) for x, y in corners]
