"""Runs code once a module has been imported, without importing it."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(
        self, fullname: str, *_args: object, **_kwargs: object
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_act(module: types.ModuleType) -> None:
                load(module)
                self._action()

            vars(spec.loader)["exec_module"] = load_and_act
        return spec


def after_import(name: str, action: Callable[[], object]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))
