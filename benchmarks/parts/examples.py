"""Imports the examples, whose jobs are benchmarks too."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

FOLDER = str(Path(__file__).parents[2] / "examples")


def example(name: str) -> ModuleType:
    if FOLDER not in sys.path:  # they import each other
        sys.path.append(FOLDER)
    return importlib.import_module(name)
