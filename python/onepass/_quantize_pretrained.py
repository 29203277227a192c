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


def _file_of(name: str, file: str) -> str | None:
    from transformers.utils import cached_file

    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)  # type: ignore[no-any-return]


def _sentence_transformer(options: argparse.Namespace, config: object, folder: str) -> list[Any]:
    import transformers

    name = str(options.input)
    if options.model_class:
        raise ValueError(f"--class is for Transformers, and {name} is for sentence-transformers")
    if importlib.util.find_spec("sentence_transformers") is None:
        raise ValueError(f"{name} needs sentence-transformers: pip install sentence-transformers")
    import sentence_transformers

    kind = "SentenceTransformer"
    if file := _file_of(name, "config_sentence_transformers.json"):
        kind = json.loads(Path(file).read_bytes()).get("model_type", kind)
    loading = {"quantization_config": config}
    whole = getattr(sentence_transformers, kind)(name, device="cpu", model_kwargs=loading)
    parts = [m for m in whole.modules() if isinstance(m, transformers.PreTrainedModel)]
    if not (quantized := [part for part in parts if "onepass_report" in vars(part)]):
        raise ValueError(f"{name} holds no float model of Transformers to quantize")
    whole.save(folder, create_model_card=False)
    return quantized


def _has_processor(name: str, config: object) -> bool:
    """A tokenizer may be its vocabulary alone, under a name that its class gives."""
    import transformers

    tokenizer = transformers.TOKENIZER_MAPPING.get(type(config), None)
    files = "tokenizer_config", "tokenizer", "preprocessor_config", "processor_config"
    vocabularies = getattr(tokenizer, "vocab_files_names", {}).values()
    return any(_file_of(name, f) for f in (*(f"{file}.json" for file in files), *vocabularies))


def _transformer(options: argparse.Namespace, config: object, folder: str) -> list[Any]:
    import transformers

    name = str(options.input)
    stock = transformers.AutoConfig.from_pretrained(name)
    kind = options.model_class or (stock.architectures or ["AutoModel"])[0]
    found: Any = getattr(transformers, kind, None)
    if not (kind.startswith("AutoModel") and found) and not hasattr(found, "base_model_prefix"):
        raise ValueError(f"cannot load {name}: this Transformers has no model class {kind}")
    model, loading = found.from_pretrained(
        name, quantization_config=config, output_loading_info=True
    )
    if (unused := sorted(loading["unexpected_keys"])) and not options.model_class:
        raise ValueError(
            f"{name} holds weights that a {type(model).__name__} would lose, such as {unused[0]}. "
            "Name the class that you will load it with, as in --class AutoModel."
        )
    model.save_pretrained(folder)
    if _has_processor(name, stock):
        transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder)
    else:
        print(printable(f"{name} has no tokenizer or processor to go with it."))
    if getattr(stock, "adapter_attn_dim", None):
        print("Its adapters for other languages are files of their own: copy those that you need.")
    return [model]


def run(options: argparse.Namespace) -> int:
    _check_arguments(options)
    import transformers

    import onepass.torch

    name, target = str(options.input), options.output.resolve()
    if _file_of(name, "adapter_config.json"):
        raise ValueError(
            f"{name} has a PEFT adapter, and Transformers would save that alone. Merge it with "
            "merge_and_unload(), save the result, and quantize that."
        )
    stock = _file_of(name, "config.json") and transformers.AutoConfig.from_pretrained(name)
    if getattr(stock, "quantization_config", None):
        raise ValueError(f"{name} is quantized already; start from the float model")
    config = onepass.torch.OnepassConfig(
        options.weights, skip=options.skip or (), skip_padding=options.skip_padding
    )
    write = _sentence_transformer if _file_of(name, "modules.json") else _transformer
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as draft:
        (folder := Path(draft, "model")).mkdir()
        for model in write(options, config, str(folder)):
            print(model.onepass_report)
        folder.replace(target)
    print(printable(f"Wrote {options.output}. {_HOW_TO_LOAD}"))
    return 0
