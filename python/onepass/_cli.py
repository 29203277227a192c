"""The `onepass` command."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onepass import _core, _fuse_command, _machine, _quantize_command
from onepass._report import printable
from onepass.bench import _command as bench
from onepass.bench._demo import command as demo
from onepass.bench._models import command as models


def _info(_: argparse.Namespace) -> None:
    library = _machine.onnxruntime_library()
    nodes = {"onnx library": printable(library) if library.exists() else "not built"}
    for label, value in (_machine.describe() | nodes).items():
        print(f"{label:18} {value}")


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Lets `kill` and a closed terminal remove our drafts, as Ctrl-C does."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal if is_main else ():
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal if is_main else ():
            signal.signal(number, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="onepass", description="Fused operators for the CPU.")
    parser.add_argument("--version", action="version", version=_core.version)
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="describe this build and this machine").set_defaults(run=_info)
    _fuse_command.configure(commands.add_parser("fuse", help="put fused nodes into an ONNX model"))
    _quantize_command.configure(commands.add_parser("quantize", help="put a model in int8"))
    demo.configure(commands.add_parser("demo", help="time a model in int8 beside ONNX Runtime"))
    bench.configure(commands.add_parser("bench", help="check and time the operators against peers"))
    models.configure(commands.add_parser("bench-models", help="the same for whole models in int8"))
    options = parser.parse_args(arguments)
    try:
        with _unwinding_on_signals():
            return options.run(options) or 0
    except AssertionError as error:  # The benchmark's failures, a line each.
        print(f"onepass: {error}", file=sys.stderr)
        return 1
    except (ValueError, OSError) as error:
        print(f"onepass: {printable(error)}", file=sys.stderr)
        return 1
    except MemoryError:
        print("onepass: there is not enough memory", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
