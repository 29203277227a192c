"""Reads a user's text file."""

from pathlib import Path


def read_sentences(path: Path) -> list[str]:
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text: {error}") from error
    sentences = [line.strip() for line in text.splitlines() if line.strip()]
    if not sentences or "\0" in text:
        raise ValueError(f"{path} holds no UTF-8 or UTF-16 text")
    return sentences
