"""Describes the public API of the onepass that is imported. Run on a release, it pins that."""

import argparse
import importlib
import inspect
import json
from unittest import mock

import torch

MODULES = ("onepass", "onepass.torch", "onepass.torch.nn", "onepass.onnx")


def _parameters(function, **options):
    parameters = inspect.signature(function, **options).parameters.values()
    return [
        f"{p.kind.name} {p.name}" + f"={p.default!r}" * (p.default is not p.empty)
        for p in parameters
    ]


def _signatures():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value):
                continue
            yield path, _parameters(value)
            for method in ("__call__", "forward") if inspect.isclass(value) else ():
                if inspect.isfunction(getattr(value, method, None)):
                    yield (
                        f"{path}.{method}",
                        _parameters(getattr(value, method), follow_wrapped=False),
                    )


def _schemas():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        if name.startswith("onepass::"):
            schema = getattr(torch.ops.onepass, name.removeprefix("onepass::")).default._schema
            arguments = [
                f"{a.real_type} {a.name}" + f"={a.default_value!r}" * a.has_default_value()
                for a in schema.arguments
            ]
            yield f"{name} -> {len(schema.returns)}", arguments


def _flags():
    from onepass._cli import main

    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = lambda parser, *_: (_ for _ in ()).throw(SystemExit(parser))
        try:
            main([])
        except SystemExit as stop:
            commands = stop.code._subparsers._group_actions[0].choices
    for command, parser in commands.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"onepass {command} {flag}", [f"{type(action).__name__} {action.nargs}"]


def describe():
    """Each name with its parameters, in order."""
    return dict([*_signatures(), *_schemas(), *_flags()])


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in describe().items()]
    print("{\n" + ",\n".join(lines) + "\n}")
