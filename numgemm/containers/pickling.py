"""How arrays are kept inside packed matrices and plans, and written into their pickles.

A stored array is plain data: it depends on no processor, NumPy version or array library.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from numgemm.calls.call import Held, view
from numgemm.core.arrays import HostArray
from numgemm.core.cache import imported
from numgemm.core.dtypes import BY_NAME, NIBBLES, UINT8, UINT16, bits, raw_type
from numgemm.core.formula import Formula, Step, expanded
from numgemm.core.names import damaged
from numgemm.core.site import Site
from numgemm.core.strides import ceil_div
from numgemm.cpu.sites import NUMPY
from numgemm.lowering import elementwise
from numgemm.lowering.executable import run_now
from numgemm.lowering.operands import Operand, Recipe
from numgemm.lowering.program import Program

FORMAT_VERSION = 3

# Later versions only add fields, which an earlier reader would drop without a word.
_ADDED_IN = {
    2: {
        "PackedMatrix": {"offset": None},
        "MatmulPlan": {"b_offset": None, "group_size": None, "a_quantize": None},
    },
    3: {"PackedMatrix": {"compact": None}},
}

# What a traced function holds beside operations.
_TRACED_STEPS = {"input", "constant", "cast", "truncate", "store", "library", "traced"}

_PAIRS_AT_ONCE = 1 << 16  # so that the temporaries stay in the cache


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """While a pickle's state is taken apart, a missing field or a value of the wrong kind is damage."""
    try:
        yield
    except KeyError as error:
        raise damaged(what, f"it lacks the field {error}") from None
    except (AttributeError, IndexError, TypeError) as error:
        raise damaged(what, str(error)) from error


def migrated(what: str, state: dict[str, Any]) -> dict[str, Any]:
    """The state as this release would have written it."""
    if (version := operator.index(state["version"])) < 1:
        raise TypeError(f"there is no format {version}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this {what} was pickled in format {version} by a newer numgemm; "
            f"this one reads formats up to {FORMAT_VERSION}, so upgrade it"
        )
    for later in range(version + 1, FORMAT_VERSION + 1):
        state = _ADDED_IN[later].get(what, {}) | state
    return state


def decode_formula(stored: Iterable[tuple[Any, ...]]) -> Formula:
    """A traced function, in today's operations."""
    operations = imported("numgemm.codegen.operations").OPERATIONS
    formula = tuple(Step(*step) for step in stored)
    for term, (_, dtype, arguments, _) in enumerate(formula):
        if dtype not in BY_NAME or not all(0 <= x < term for x in arguments):
            raise TypeError(f"step {term} of a post-op is {tuple(formula[term])}")
    formula = expanded(formula, _without_power)
    if unknown := {step.op for step in formula} - operations.keys() - _TRACED_STEPS:
        raise ValueError(
            f"the pickle holds the operation {unknown.pop()!r} of a newer numgemm, so upgrade it"
        )
    return formula


def _without_power(step: Step, term: int) -> list[Step]:
    """Release 0.1 wrote `power`, and 0.2 passed it on in format 2. It is the activation `pow` at alpha 1."""
    if step.op != "power":
        return [step]
    x, exponent = step.arguments
    return [Step("constant", step.dtype, (), (1.0).hex()), Step("pow", step.dtype, (x, term, exponent))]


def hold(name: str, value: Any, site: Site) -> Any:
    """A private copy at `site`. None and scalars stay as they are."""
    if value is None or type(value) in (bool, int, float):
        return value
    host = _host_copy(name, value)
    return Held(site, site.keep(site.upload(host))) if host.ndim else host[()]


def release(value: Any, site: Site) -> Any:
    """A copy of what `hold` returned, as an array of `site`'s library."""
    return site.export(site.upload(_host_copy("", value))) if type(value) is Held else value


def _host_copy(name: str, value: Any) -> HostArray:
    source, array = view(name, value)
    return source.download(array).copy()


def encode(value: Any, wrap: Callable[[memoryview], Any] = bytes) -> Any:
    """What `hold` returned, with an array as (type, shape, little-endian bytes in C's order).

    4-bit values lie two to a byte, the earlier in the low half.
    """
    if value is None or type(value) in (bool, int, float):
        return value
    array = value.site.download(value.array) if type(value) is Held else np.asarray(value)
    raw = np.ravel(array).view(f"u{array.itemsize}").astype(f"<u{array.itemsize}", copy=False)
    if array.dtype in NIBBLES:
        raw = _paired(raw)
    return array.dtype.name, array.shape, wrap(raw.view(UINT8).data.toreadonly())


def decode(encoded: Any) -> Any:
    """An array may be a view of the bytes. It is called inside `reading`."""
    if not isinstance(encoded, tuple):
        return encoded
    if len(encoded) != 3 or min(encoded[1], default=0) < 0:
        raise TypeError("an array is not a type, a shape and bytes")
    name, shape, content = encoded
    if name not in BY_NAME:
        raise ValueError(f"the pickle holds an array of {name}, a type of a newer numgemm, so upgrade it")
    dtype, count, raw = BY_NAME[name], math.prod(shape), np.frombuffer(content, UINT8)
    if len(raw) != (size := ceil_div(count * bits(dtype), 8)):
        fault = "truncated" if len(raw) < size else "too long"
        raise TypeError(f"a {shape} array of {name} is {fault}, with {len(raw)} bytes and not {size}")
    if dtype in NIBBLES:
        raw = _unpaired(raw)[:count]
    return raw.view(f"<u{dtype.itemsize}").astype(raw_type(dtype), copy=False).view(dtype).reshape(shape)


def _paired(nibbles: HostArray) -> HostArray:
    pairs, twos = np.empty(ceil_div(len(nibbles), 2), UINT8), nibbles[: len(nibbles) & ~1].view("<u2")
    for start in range(0, len(twos), _PAIRS_AT_ONCE):
        some = twos[start : start + _PAIRS_AT_ONCE] & 0x0F0F
        pairs[start : start + len(some)] = some | some >> 4
    pairs[len(twos) :] = nibbles[2 * len(twos) :] & 15
    return pairs


def _unpaired(pairs: HostArray) -> HostArray:
    twos = np.empty(len(pairs), UINT16)
    run_now(NUMPY, _spread_pairs, twos, pairs)
    return twos.astype("<u2", copy=False).view(UINT8)


def _spread_pairs(program: Program, twos: Operand, pairs: Operand) -> None:
    recipe = Recipe()
    x = recipe.read(pairs, UINT16)
    x = recipe.apply("bitwise_or", x, recipe.apply("mul", x, recipe.constant(16, UINT16)))
    x = recipe.apply("bitwise_and", x, recipe.constant(0x0F0F, UINT16))
    elementwise.store(program, twos, recipe.fused(x, UINT16))
