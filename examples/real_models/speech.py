"""Speech from a recording, or from espeak-ng."""

import io
import math
import shutil
import subprocess
from pathlib import Path
from typing import Any

import scipy.signal
import soundfile

RATE = 16000


def read_speech(source: Path | io.BytesIO) -> Any:
    """Returns one channel at the model's sample rate."""
    try:
        samples, rate = soundfile.read(source, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"cannot read {source} as sound: {error.error_string}") from error
    if len(samples) < rate // 10:
        raise ValueError(f"{source} holds less than a tenth of a second of sound")
    common = math.gcd(rate, RATE)
    return scipy.signal.resample_poly(samples.mean(1), RATE // common, rate // common)


def speak(sentence: str) -> Any:
    if not shutil.which("espeak-ng"):
        raise ValueError("install espeak-ng, or pass a recording with --speech")
    command = ["espeak-ng", "--stdout", "-v", "en-us", "-s", "140"]
    return read_speech(io.BytesIO(subprocess.check_output(command, input=sentence.encode())))
