"""Sends a call with Dask operands to its lazy form. Dask is never imported for any other call."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from numgemm.api.repeats import Repeats


def any_is_lazy(operands: Iterable[Any]) -> bool:
    dask_array = getattr(sys.modules.get("dask.array"), "Array", None)
    return dask_array is not None and any(isinstance(x, dask_array) for x in operands)


def or_lazy(
    name: str, gather: Callable[..., Any], operands: Callable[..., Any], module: str = "dask_arrays"
) -> Repeats:
    """A Dask array among `operands(arguments)` sends the call to the function `name` of `module`."""

    def full_path(*arguments: Any) -> Any:
        if any_is_lazy(operands(arguments)):
            return getattr(importlib.import_module(f"numgemm.api.{module}"), name)(*arguments)
        return gather(*arguments)

    return Repeats(full_path)
