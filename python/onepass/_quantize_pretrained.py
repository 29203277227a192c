"""`onepass quantize`, for a model of Transformers or of sentence-transformers."""

import argparse
import importlib.util
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from onepass._report import printable

_HOW_TO_LOAD = "After `import onepass.torch`, it loads as any other model does."


def _check_arguments(options: argparse.Namespace) -> None:
    for name in ("check", "inputs", "tolerance", "calibration"):
        if getattr(options, name) not in (None, False):
            raise ValueError(f"--{name} is for ONNX files, and {options.input} is not one")
    target = options.output
    if target.is_symlink() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
        raise ValueError(f"cannot write {target}: it exists; name a new or an empty folder")
    if not os.access(parent := target.resolve().parent, os.W_OK) or not parent.is_dir():
        raise ValueError(f"cannot write {target}: {parent} is not a writable folder")
    for name in ("torch", "transformers"):
        if importlib.util.find_spec(name) is None:
            raise ValueError(
                f"{options.input} is no ONNX file, and a folder or a name needs {name}"
            )


def _sentence_transformer(name: str, loading: dict[str, Any], folder: str) -> Any:
    import transformers

    if importlib.util.find_spec("sentence_transformers") is None:
        raise ValueError(f"{name} needs sentence-transformers: pip install sentence-transformers")
    import sentence_transformers

    kind = "SentenceTransformer"
    if file := _file_of(name, "config_sentence_transformers.json"):
        kind = json.loads(Path(file).read_bytes()).get("model_type", kind)
    whole = getattr(sentence_transformers, kind)(name, device="cpu", model_kwargs=loading)
    whole.save(folder, create_model_card=False)
    return next(m for m in whole.modules() if isinstance(m, transformers.PreTrainedModel))


def _file_of(name: str, file: str) -> str | None:
    from transformers.utils import cached_file

    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)  # type: ignore[no-any-return]


def _transformer(name: str, loading: dict[str, Any], folder: str) -> Any:
    import transformers

    declared = (transformers.AutoConfig.from_pretrained(name).architectures or [""])[0]
    model = getattr(transformers, declared or "AutoModel").from_pretrained(name, **loading)
    model.save_pretrained(folder)
    files = "tokenizer_config", "tokenizer", "preprocessor_config", "processor_config"
    if any(_file_of(name, f"{file}.json") for file in files):
        transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder)
    else:
        print(printable(f"{name} has no tokenizer or processor to go with it."))
    return model


def run(options: argparse.Namespace) -> int:
    _check_arguments(options)
    import transformers

    import onepass.torch

    name, target = str(options.input), options.output.resolve()
    stock = transformers.AutoConfig.from_pretrained(name)
    if getattr(stock, "quantization_config", None):
        raise ValueError(f"{name} is quantized already; start from the float model")
    if not hasattr(transformers, declared := (stock.architectures or ["AutoModel"])[0]):
        raise ValueError(f"{name} is a {declared}, which this Transformers does not have")
    config = onepass.torch.OnepassConfig(
        options.weights, skip=options.skip or (), skip_padding=options.skip_padding
    )
    write = _sentence_transformer if _file_of(name, "modules.json") else _transformer
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as draft:
        (folder := Path(draft, "model")).mkdir()
        print(write(name, {"quantization_config": config}, str(folder)).onepass_report)
        folder.replace(target)
    print(printable(f"Wrote {options.output}. {_HOW_TO_LOAD}"))
    return 0
