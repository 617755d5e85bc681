"""The door of a function's full path, for operands with labels and for Dask's, which make the call lazy.

A repeated call never comes here. Dask is never imported for any other call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numgemm.api.repeats import Repeats
from numgemm.calls.array_types import is_lazy
from numgemm.calls.complex_views import is_complex
from numgemm.calls.labels import Paired, require_agreement
from numgemm.core.cache import imported
from numgemm.core.tracing import tracing
from numgemm.ops.pairing import foreign_operands, has_labels


def any_is_lazy(arguments: Sequence[Any]) -> bool:
    return "dask.array" in sys.modules and any(map(is_lazy, foreign_operands(arguments)))


def check_labels(pairing: Callable[..., Iterable[Paired]], arguments: Sequence[Any]) -> None:
    if "pandas" in sys.modules and has_labels(foreign_operands(arguments)):  # xarray imports pandas
        require_agreement(pairing(*arguments))


def door(
    gather: Callable[..., Any],
    pairing: Callable[..., Iterable[Paired]],
    lazy_form: str | None = None,
    complex_form: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Runs a function. A Dask array among its arguments sends them to `lazy_form`, "module.name" in dask/."""

    def full_path(*arguments: Any) -> Any:
        if tracing.get() is not None:
            return imported("numgemm.capture").primitive(gather, arguments)
        check_labels(pairing, arguments)
        if lazy_form and any_is_lazy(arguments[1:]):
            module, name = lazy_form.split(".")
            return getattr(imported(f"numgemm.dask.{module}"), name)(*arguments)
        if complex_form and any(map(is_complex, arguments[1:3])):
            return complex_form(*arguments)
        return gather(*arguments)

    return Repeats(full_path).run
