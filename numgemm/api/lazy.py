"""Sends a call with Dask operands to its lazy form. Dask is never imported for any other call."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from numgemm.api.repeats import Repeats


def or_lazy(
    name: str, gather: Callable[..., Any], operands: Callable[..., Any], module: str = "dask_arrays"
) -> Repeats:
    """A Dask array among `operands(arguments)` sends the call to the function `name` of `module`."""

    def full_path(*arguments: Any) -> Any:
        dask_array = getattr(sys.modules.get("dask.array"), "Array", None)
        if dask_array is not None and any(isinstance(x, dask_array) for x in operands(arguments)):
            return getattr(importlib.import_module(f"numgemm.api.{module}"), name)(*arguments)
        return gather(*arguments)

    return Repeats(full_path)
