"""Python imports this at start-up, because `bagtag run` puts its folder on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def _run_the_hidden_sitecustomize() -> None:
    others = [path for path in sys.path if path != os.path.dirname(__file__)]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


def _switch_on() -> None:
    if find_spec("bagtag") is None:
        sys.stderr.write(f"bagtag is not installed for {sys.executable}, so this process is not traced\n")
        return
    from bagtag import _setup
    from bagtag.registry import INTEGRATIONS
    from bagtag.settings import Options

    _setup.auto_instrument(INTEGRATIONS, Options())


try:
    _run_the_hidden_sitecustomize()
finally:
    _switch_on()
