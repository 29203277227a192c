"""`onepass quantize`."""

import argparse
from pathlib import Path
from typing import Any

from onepass import _quantize_pretrained
from onepass._fuse_command import add_shared_arguments, require_onnx, rewrite
from onepass._report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments."""
    add_shared_arguments(parser, "an ONNX model, or the name or folder of a Hugging Face one")
    add = parser.add_argument
    add("--weights", choices=["int8", "int4"], default="int8", help="int4 is not for ONNX")
    add("--calibration", type=Path, metavar="FILE", help="an .npz file of sample inputs, by name")
    add("--skip", action="append", metavar="PATTERN", help="a glob of layers to leave in float")
    add("--class", dest="model_class", metavar="NAME", help="of Transformers, such as AutoModel")
    padding = parser.add_mutually_exclusive_group().add_argument
    padding(
        "--skip-padding", action="store_true", help="give zeros at the outputs' padded positions"
    )
    padding("--keep-padding", action="store_false", dest="skip_padding", help="compute all padding")
    parser.set_defaults(run=_run, skip_padding=None)


def _run(options: argparse.Namespace) -> int:
    source = options.input
    # A file is ONNX under any name. What does not exist may be a hub's name.
    is_name = not source.exists() and len(source.parts) <= 2 and not source.is_absolute()
    if source.is_dir() or (is_name and ".onnx" not in (source.suffix, options.output.suffix)):
        return _quantize_pretrained.run(options)
    if options.weights != "int8":
        raise ValueError(f"--weights {options.weights} is for Hugging Face models, not for ONNX")
    if options.model_class:
        raise ValueError("--class is for Hugging Face models, not for ONNX")
    require_onnx("quantize")
    from onepass.onnx._int8.quantize import quantize_in_place
    from onepass.onnx._runtime import inputs

    def change(stored: Any) -> Report:
        samples, notes = None, list[str]()
        if options.calibration:
            arrays, notes = inputs.read(options.calibration, stored.proto)
            samples = list(inputs.batches(arrays, stored.proto))
        report = quantize_in_place(stored, samples, options.skip or (), options.skip_padding)
        report.notes += notes
        return report

    return rewrite(options, "quantized", change, options.calibration)
