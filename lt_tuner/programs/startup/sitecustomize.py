"""Python imports this as it starts, since `lt-tuner run` puts its folder first on PYTHONPATH.

It does nothing until the program has imported torch. Older Pythons that the program starts run it too.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any


class _AfterTorch:
    """An import hook that attaches lt-tuner once torch has been imported."""

    def __init__(self, settings: Any) -> None:
        self._settings, self._is_finding, self._depth = settings, False, 0
        self._stderr = _stderr()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # If a module of ours is importing torch, that module must be whole before we import it too.
        if self._is_finding or not (name == "torch" or name.startswith("lt_tuner.")):
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        loader = spec and spec.loader
        if isinstance(loader, importlib.machinery.SourceFileLoader):  # which is the module's own
            loader.exec_module = partial(self._execute, loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _execute(self, execute: Any, module: Any) -> None:
        self._depth += 1
        try:
            execute(module)
        finally:
            self._depth -= 1
        if not self._depth and "torch" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            if self._settings["on_cpu"]:
                self._attach()
            else:  # so that a process which only launches workers is left alone, and can still fork
                sys.modules["torch"].cuda._lazy_call(self._attach)

    def _attach(self) -> None:
        try:
            importlib.import_module("lt_tuner.programs.attach").attach(**self._settings, warn=self._warn)
        except Exception as error:
            self._warn(f"products under {sys.executable} do not reach the dispatcher: {error!r}")

    def _warn(self, message: str) -> None:
        # Not through `sys.stderr`, whose failure to flush would change the exit status.
        if self._stderr and self._stderr == _stderr():  # else the descriptor may be a file of the program's
            with suppress(OSError):
                os.write(2, os.fsencode(f"lt-tuner: {message}\n"))


def _stderr() -> Any:
    with suppress(OSError):
        found = os.fstat(2)
        return found.st_dev, found.st_ino


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    if "LT_TUNER_RUN" in os.environ:
        sys.meta_path.insert(0, _AfterTorch(json.loads(os.environ["LT_TUNER_RUN"])))
    # The program's own, which this one hides.
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
