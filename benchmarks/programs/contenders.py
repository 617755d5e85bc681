"""A program under `fuse`, NumPy, Numba and JAX, each checked against what NumPy gives."""

import os
import types
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numba
import numpy as np

import numgemm as ng
from benchmarks.harness.case import Contender
from benchmarks.parts.data import agrees
from benchmarks.programs.program import Arrays, Program

# Relative to the largest magnitude. They allow for many steps, and for NumPy's own rounding in long sums.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4}


def _as_tuple(result: Any) -> tuple:
    return result if isinstance(result, tuple) else (result,)


def _outcome(program: Program, function: Callable) -> tuple:
    arguments = program.new_arguments()
    result = function(*arguments)
    return arguments[: program.written] or _as_tuple(result)


def _matches(results: tuple, expected: Arrays, same_types: bool = False) -> bool:
    arrays = [np.asarray(result) for result in results]
    return len(arrays) == len(expected) and all(
        ours.shape == theirs.shape
        and (ours.dtype == theirs.dtype or not same_types)
        and agrees(ours, theirs, TOLERANCES.get(theirs.dtype.name, 0) * np.abs(theirs).max())
        for ours, theirs in zip(arrays, expected, strict=True)
    )


def _compiled_by_numba(program: Program, parallel: bool) -> Callable | None:
    compiled = numba.njit(program.loops or program.function, parallel=parallel)
    try:
        with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
            compiled(*program.new_arguments())
    except Exception:
        # Numba refuses with errors of many types, some only as it runs. A version written for it must work.
        if program.loops:
            raise
        return None
    return compiled


@lru_cache(maxsize=1)
def _jax_on(threads: int) -> Any:
    """XLA sizes its pool of threads as its client starts, so each count needs a new client."""
    import jax.extend.backend

    os.environ["PJRT_NPROC"] = str(threads)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.extend.backend.clear_backends()
    return jax


def _with_numpy_as(library: types.ModuleType, function: Callable) -> Callable:
    """A copy of the function, and of those beside it in its module, in which `np` is another library."""
    names = function.__globals__ | {"np": library}
    for name, value in function.__globals__.items():
        if isinstance(value, types.FunctionType) and value.__module__ == function.__module__:
            names[name] = types.FunctionType(value.__code__, names)
    return names[function.__name__]


def _under_jax(program: Program, expected: Arrays) -> Contender:
    jax, source = _jax_on(ng.get_num_threads()), program.functional or program.function
    function = _with_numpy_as(jax.numpy, source)

    def on_device() -> list:
        return [jax.numpy.array(x) if isinstance(x, np.ndarray) else x for x in program.new_arguments()]

    arguments = on_device()
    scalars = [place for place, x in enumerate(arguments) if isinstance(x, int | float)]
    # Donated buffers let JAX work in place too.
    jitted = jax.jit(function, static_argnums=scalars, donate_argnums=range(program.written))

    def call() -> None:
        results = _as_tuple(jax.block_until_ready(jitted(*arguments)))
        arguments[: program.written] = results[: program.written]

    return Contender("jax", call, lambda: _matches(_as_tuple(jitted(*on_device())), expected))


def contenders(program: Program, peers: frozenset[str]) -> Iterator[Contender]:
    """Each is timed on arguments of its own, and checked on new ones."""
    expected = tuple(map(np.asarray, _outcome(program, program.function)))

    def enter(name: str, function: Callable, same_types: bool = False) -> Contender:
        call = partial(function, *program.new_arguments())
        return Contender(name, call, lambda: _matches(_outcome(program, function), expected, same_types))

    yield enter("numgemm", ng.fuse(program.function), same_types=True)
    if "numpy" in peers:
        yield enter("numpy", program.function)
    if "numba" in peers and (serial := _compiled_by_numba(program, parallel=False)):
        yield enter("numba", serial)
        numba.set_num_threads(min(ng.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
        if parallel := _compiled_by_numba(program, parallel=True):
            yield enter("numba parallel", parallel)
    if "jax" in peers:
        yield _under_jax(program, expected)
