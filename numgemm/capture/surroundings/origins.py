"""Sorts code by where it comes from: followed, a library's that depends only on its arguments, or refused."""

from __future__ import annotations

import inspect
import sys
import types
from typing import Any

import numpy as np

ARRAY_LIBRARIES = frozenset(
    "numpy scipy dpnp dpctl cupy cupyx cupy_backends ml_dtypes numba numgemm array_api_compat".split()
)
# The rest of the standard library is refused, since it may look at the world. Logs count as `print`.
_PURE = frozenset(
    """abc bisect builtins cmath collections collections_abc contextlib copy dataclasses decimal enum
    fractions functools heapq inspect itertools json keyword logging math numbers operator pprint re reprlib
    statistics string struct textwrap types typing warnings""".split()
)
_RANDOM = frozenset(("random", "secrets", "uuid", "urandom", "getrandom", "rand", "randn", "rvs", "qmc"))
_SEEDS = frozenset(("rng", "random_state", "seed"))
_CLOCKS = frozenset(("time", "datetime", "timeit"))
_UNSEEN = frozenset(
    """builtins.open builtins.input builtins.eval builtins.exec builtins.globals builtins.breakpoint
    numpy.load numpy.loadtxt numpy.genfromtxt numpy.fromfile numpy.fromregex numpy.memmap numpy.open_memmap
    numpy.save numpy.savez numpy.savez_compressed numpy.savetxt numpy.set_printoptions numpy.seterrcall
    numpy.geterr cupy.load cupy.save cupy.fromfile dpnp.loadtxt dpnp.fromfile numgemm.set_num_threads
    numgemm.get_num_threads""".split()
)
INDEXED = ("mgrid", "ogrid", "r_", "c_")  # NumPy's functions that take square brackets
_COMPILED = ("cython_function_or_method", "fused_cython_function", "_ArrayFunctionDispatcher")
_HEAP_TYPE = 1 << 9  # among a type's flags
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def module_of(value: Any) -> str:
    """The name of the module that defines a function or a class, or else the value's class."""
    kind = type(value)
    if kind is types.FunctionType:
        return str(value.__globals__.get("__name__"))  # `functools.wraps` overwrites `__module__`
    if kind is types.MethodType:
        return module_of(value.__func__)
    if issubclass(kind, types.ModuleType):
        return str(vars(value).get("__name__"))
    if kind is types.BuiltinFunctionType:
        return value.__module__ or ("" if value.__self__ is None else module_of(value.__self__))
    if kind in _C_METHODS:
        return module_of(value.__objclass__)
    if kind.__name__ in _COMPILED:
        return str(value.__module__)
    return str((value if issubclass(kind, type) else kind).__module__)


def package_of(value: Any) -> str:
    return module_of(value).partition(".")[0]


def is_library(value: Any) -> bool:
    package = package_of(value)
    if package not in sys.stdlib_module_names:
        return package in ARRAY_LIBRARIES
    if issubclass(type(value), type) and value.__flags__ & _HEAP_TYPE and not is_written_in_c(value):
        # `make_dataclass`, `exec` and their like label the user's classes with a standard module's name.
        found: Any = sys.modules.get(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is value
    # A user's own module may be called `code` or `signal`.
    path = getattr(sys.modules.get(package), "__file__", None)
    return path is None or path.startswith((sys.base_prefix, sys.base_exec_prefix))


def is_fused(value: Any) -> bool:
    return package_of(type(value)) == "numgemm" and "__wrapped__" in getattr(value, "__dict__", ())


def is_unfollowed_function(value: Any) -> bool:
    """A closure of a library's is followed where it may hold the user's functions."""
    kind = type(value)
    if kind is types.FunctionType:
        if (
            package_of(value) in ("functools", "contextlib")
            and value.__closure__
            and "<locals>" in value.__code__.co_qualname
        ):
            return False
        return is_library(value) and is_library(vars(value).get("__wrapped__"))
    if kind is types.BuiltinFunctionType or kind.__name__ in _COMPILED or is_distribution(value):
        return True
    if is_indexed(value):
        return True
    # These are the ufuncs and scalar types of the other array libraries.
    is_like_numpys = "func" in kind.__name__.lower() or module_of(kind).startswith("numba.core.types")
    return callable(value) and package_of(kind) in ARRAY_LIBRARIES and is_like_numpys


def is_indexed(value: Any) -> bool:
    return any(value is getattr(np, name) for name in INDEXED)


def is_distribution(value: Any) -> bool:
    """One of SciPy's, whose methods are checked one by one, since some draw random numbers."""
    return package_of(type(value)) == "scipy" and hasattr(type(value), "pdf") | hasattr(type(value), "pmf")


def _takes_a_seed(function: Any) -> bool:
    try:
        return not _SEEDS.isdisjoint(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return False


def is_written_in_c(cls: type) -> bool:
    return not cls.__flags__ & _HEAP_TYPE or any(
        (type(member) in _C_METHODS and member.__objclass__ is cls)
        or (type(member) is types.BuiltinFunctionType and member.__self__ is cls)
        for member in vars(cls).values()
    )


def objection(value: Any) -> str | None:
    """Why a library's function or class, or code that is written in C, cannot be used."""
    if is_fused(value) or is_distribution(value):
        return None
    if type(value) is np.ufunc:
        return "np.frompyfunc cannot be followed" if value.__name__.endswith("(vectorized)") else None
    parts = [part.lstrip("_") for part in module_of(value).split(".")]
    name = getattr(value, "__name__", type(value).__name__)
    if parts[0] == "argparse" and name in ("Namespace", "_AttributeHolder"):
        return None
    if _RANDOM.intersection((*parts, name)) or (parts[0] == "scipy" and _takes_a_seed(value)):
        return "it draws random numbers"
    if parts[0] in _CLOCKS or name in ("times", "datetime64"):
        return "it reads the clock"
    is_known = is_library(value) and (parts[0] in _PURE or parts[0] in ARRAY_LIBRARIES)
    if (
        not is_known
        or f"{parts[0]}.{name}" in _UNSEEN
        or parts[:2] in (["scipy", "io"], ["scipy", "datasets"])
    ):
        return f"what {parts[0]}.{name} reads and changes cannot be followed"
    return None
