"""What a traced function calls in place of a library's function. dpnp's and CuPy's count as NumPy's."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.capture import functions, host, operations, scalars, surroundings
from numgemm.capture.dispatch import FUNCTIONS, call, dispatch
from numgemm.capture.recipes import items_in
from numgemm.capture.recorder import current
from numgemm.capture.surroundings.origins import INDEXED
from numgemm.capture.symbols import Array, Number, Symbol
from numgemm.core.cache import imported
from numgemm.core.dtypes import BY_NAME

# Each module whose functions are known by name, with their prefix and the module that it mirrors.
_MODULES = {
    **{name: ("", "numpy") for name in ("numpy", "dpnp", "cupy")},
    **{f"{name}.linalg": ("linalg.", "numpy.linalg") for name in ("numpy", "dpnp", "cupy")},
    **{f"{name}.fft": ("fft.", "numpy.fft") for name in ("numpy", "dpnp", "cupy")},
    **{
        f"{name}.lib.stride_tricks": ("stride_tricks.", "numpy.lib.stride_tricks")
        for name in ("numpy", "cupy")
    },
    **{
        name: ("special.", "scipy.special")
        for name in ("scipy.special", "cupyx.scipy.special", "dpnp.scipy.special")
    },
}
_ARRAY_LIBRARIES = ("numpy", "scipy", "dpnp", "cupy", "cupyx")
# These make arrays that may be large, so they never run on the host.
_CREATING = frozenset("zeros ones empty full eye identity tri arange linspace indices".split())
_BY_ATTRIBUTES = frozenset("isscalar iterable finfo iinfo dtype issubdtype can_cast promote_types".split())


@functools.cache
def _names_in(module: str) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for name, value in vars(sys.modules[module]).items():
        found.setdefault(id(value), []).append(name)
    return found


def _identify(function: Any) -> tuple[str, Any] | None:
    """Its name in `FUNCTIONS`, and NumPy's or SciPy's function of that name."""
    for module, (prefix, mirrored) in _MODULES.items():
        if module in sys.modules and (names := _names_in(module).get(id(function))):
            with contextlib.suppress(ImportError):  # Another library's special functions need SciPy's types.
                imported(mirrored)
            name = next((x for x in names if prefix + x in FUNCTIONS), None)
            name = name or next((x for x in names if hasattr(sys.modules.get(mirrored), x)), names[0])
            return prefix + name, function if module == mirrored else getattr(
                sys.modules.get(mirrored), name, None
            )
    return None


def apply_ufunc(ufunc: np.ufunc, method: str, inputs: Any, keywords: dict[str, Any]) -> Any:
    name, form = ufunc.__name__, None
    if _identify(ufunc) and method != "__call__":
        name, form = f"{name}.{method}", functools.partial(functions.elementwise.ufunc_method, ufunc, method)
    elif _identify(ufunc) and (operations.has_form(name) or f"ufunc.{name}" in FUNCTIONS):
        form = functools.partial(functions.elementwise.call_ufunc, ufunc)
    return dispatch(name, getattr(ufunc, method), form, inputs, keywords)


def apply_function(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Of an array library. Without arrays, it runs on the host, as it would on `x.shape`."""
    name, real = _identify(function) or (getattr(function, "__name__", repr(function)), function)
    symbols = [x for x in items_in((arguments, keywords)) if issubclass(type(x), Symbol)]
    if isinstance(real, np.ufunc) and symbols:
        return apply_ufunc(real, "__call__", arguments, keywords)
    if current().paths and str(getattr(real, "__module__", "")).startswith("numpy.polynomial"):
        return real(*arguments, **keywords)  # Its series are evaluated by operators alone.
    is_fused = name in _CREATING or any(type(x) is not Number for x in symbols) or current().is_inside
    form = (
        FUNCTIONS.get(name) if is_fused or name in ("asarray", "array", "where", "clip") and symbols else None
    )
    return dispatch(name, real, form, arguments, keywords)


def _convert(kind: type[np.generic], *given: Any) -> Any:
    if len(given) != 1 or not any(issubclass(type(x), Symbol) for x in items_in(given)):
        return apply_function(kind, given, {})
    return dispatch(kind.__name__, kind, lambda x: _as_scalar(call("asarray", x, kind)), given, {})


def _as_scalar(x: Any) -> Array:
    return x if x._shape else x[()]


def _statistic(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Python's `statistics` calls the types of its numbers, so it gets real ones where the host has them."""
    is_listed = arguments and isinstance(arguments[0], list | tuple | np.ndarray)
    if is_listed and host.recipe_of(None, arguments, keywords):
        return dispatch(f"statistics.{function.__name__}", function, None, arguments, keywords)
    return function(*arguments, **keywords)


def replacement(function: Any) -> Callable[..., Any]:
    if isinstance(function, type | types.BuiltinFunctionType) and function in scalars.BUILT_INS:
        return scalars.BUILT_INS[function]
    if (module := str(getattr(function, "__module__", None) or type(function).__module__)) == "math":
        return scalars.of_math(function)
    if module == "torch" and function is sys.modules["torch"].is_tensor:
        return lambda x: scalars.is_instance(x, sys.modules["torch"].Tensor)
    if module == "cmath":
        return scalars.of_cmath(function)
    if module == "statistics" and not isinstance(function, type):
        return functools.partial(_statistic, function)
    if module == "numba.core.types.scalars" and str(function) in BY_NAME:  # such as `numba.float32`
        function = BY_NAME[str(function)].type
    if isinstance(function, type):
        return (
            functools.partial(_convert, function)
            if issubclass(function, np.number | np.bool_)
            or module == "ml_dtypes"
            and issubclass(function, np.generic)
            else function
        )
    owner = getattr(function, "__self__", None)
    if grid := next((x for x in INDEXED if owner is getattr(np, x)), None):
        return lambda key: dispatch(grid, function, FUNCTIONS[grid], (key,), {})
    if owner is not None and not isinstance(owner, types.ModuleType):  # a method, as of a ufunc
        ufunc = (_identify(owner) or (None, None))[1]
        if not isinstance(ufunc, np.ufunc):
            return function
        return lambda *inputs, **keywords: apply_ufunc(ufunc, function.__name__, inputs, keywords)
    name = (_identify(function) or ("",))[0]
    if name == "get_array_module":
        return lambda *arrays: namespace()
    if name in _BY_ATTRIBUTES or not (name or module.partition(".")[0] in _ARRAY_LIBRARIES):
        return function
    return lambda *arguments, **keywords: apply_function(function, arguments, keywords)


class _Namespace:
    """NumPy, with the names that the array API has and NumPy 1 lacks."""

    __name__ = "numpy"
    _ALIASES = {
        **{name: "arc" + name[1:] for name in "acos acosh asin asinh atan atan2 atanh".split()},
        **{f"bitwise_{name}": name for name in ("invert", "left_shift", "right_shift")},
        **{"pow": "power", "concat": "concatenate", "permute_dims": "transpose", "bool": "bool_"},
    }

    def __init__(self, module: Any, prefix: str = "") -> None:
        self._module, self._prefix = module, prefix

    def __getattr__(self, name: str) -> Any:
        if name == "linalg":
            return _Namespace(self._module.linalg, "linalg.")
        if (
            name in self._ALIASES
            or hasattr(self._module, name)
            or (full := self._prefix + name) not in FUNCTIONS
        ):
            return getattr(self._module, self._ALIASES.get(name, name))
        return lambda *arguments, **keywords: dispatch(full, None, FUNCTIONS[full], arguments, keywords)


def namespace() -> Any:
    module = surroundings.followed(np)
    return _Namespace(module) if np.__version__.startswith("1.") else module
