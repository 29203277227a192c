"""`onepass bench-models`."""

import argparse
import dataclasses
import json
from pathlib import Path

from rich.console import Console
from rich.text import Text

import onepass
from onepass import _files, _machine, _timing
from onepass._report import printable
from onepass.bench._command import check_outputs, positive, sparing_old_files

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "Xenova/all-MiniLM-L6-v2:onnx/model.onnx",
    "answerdotai/ModernBERT-base",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "google/vit-base-patch16-224",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments."""
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        metavar="model",
        help="Hugging Face names or folders; NAME:FILE for an ONNX file (default: ten models)",
    )
    add("--peer", action="append", help="default: all that are installed")
    add("--weights", choices=["int8", "int4"], default="int8", help="int4 is not for ONNX files")
    add("--threads", type=positive, action="append", help="default: 1 and all")
    add("--rounds", type=positive, default=7, help="default: 7")
    add("--errors-only", action="store_true", help="measure errors and sizes, and time nothing")
    add("--json", type=Path, metavar="FILE", help="write the results as JSON")
    add("--markdown", type=Path, metavar="FILE", help="write the results as Markdown tables")
    add("--plot", type=Path, metavar="FILE", help="draw the speed-ups, as .png, .svg or .pdf")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    check_outputs(options)
    if options.plot and options.errors_only:
        raise ValueError("--plot needs times, so it does not go with --errors-only")
    if options.weights == "int4" and any(n.endswith(".onnx") for n in options.models or MODELS):
        raise ValueError("--weights int4 is not for ONNX files: name the models to run")
    try:
        import transformers

        from onepass.bench._models import chart, contest, tables, workloads
    except ModuleNotFoundError as error:
        raise ValueError(
            f"bench-models needs {error.name}: pip install 'onepass[models]'"
        ) from error
    if unknown := [name for name in options.peer or () if name not in contest.PEERS]:
        raise ValueError(f"there is no peer {unknown[0]!r}; there are: {', '.join(contest.PEERS)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _timing.keep_freed_memory()
    threads = options.threads or [onepass.get_num_threads(), *[1] * (not options.errors_only)]
    method = (
        options.peer or contest.PEERS,
        [*{*threads}],
        options.rounds * (not options.errors_only),
    )
    machine, results, console = _machine.describe(), [], Console(stderr=True)
    print(f"{machine['processor']}, {machine['target']}. A column's number is its threads.\n")
    names, so_far = options.models or MODELS, sparing_old_files(options)
    for name in names:
        # A spinner's thread would take time from the contenders.
        def tell(step: str, model: str = printable(name)) -> None:
            console.print(Text(f"{model}: {step}", "dim"), soft_wrap=True)

        workload = dataclasses.replace(workloads.load(name), weights=options.weights)
        results.append(contest.compete(workload, *method, tell))
        print(tables.markdown(results[-1]) + "\n", flush=True)
        wanted = options if len(results) == len(names) else so_far
        texts = {
            wanted.json: json.dumps([machine, *map(dataclasses.asdict, results)], indent=1),
            wanted.markdown: "\n\n".join(map(tables.markdown, results)),
        }
        for path in filter(None, texts):
            with _files.replacing(path) as temporary:
                temporary.write_text(texts[path] + "\n")
        if wanted.plot:
            with _files.replacing(wanted.plot) as temporary:
                chart.draw(results, f"{machine['processor']}, {machine['target']}", temporary)
