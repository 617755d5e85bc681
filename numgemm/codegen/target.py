"""The few operations that each machine spells in its own way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.np.numpy_support import from_dtype

from numgemm.codegen.emitting import active
from numgemm.codegen.emitting import builder as builder
from numgemm.codegen.values import Value
from numgemm.core.dtypes import DType


def current() -> Target:
    return active.get()


class Target:
    """Emits through LLVM's portable intrinsics. A back end overrides what its compiler lacks."""

    # Whether LLVM's casts between half and float are instructions here, and not library calls.
    converts_float16 = False

    def __init__(self, builder: ir.IRBuilder, context: Any) -> None:
        self.builder = builder
        self.context = context  # Numba's target context

    @contextlib.contextmanager
    def emitting(self) -> Iterator[None]:
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def intrinsic(self, name: str, x: Value, *others: Value) -> Value:
        """`fma`, `fmuladd`, `sqrt`, `fabs`, `rint`, `floor`, `ceil` or `trunc` on floats of one type."""
        suffix = (f"v{x.lanes}" if x.lanes else "") + f"f{8 * x.dtype.itemsize}"
        return x.like(self.call(f"llvm.{name}.{suffix}", x.ir.type, x.ir, *(o.ir for o in others)))

    def library(self, function: Callable[..., float], x: Value, *others: Value) -> Value:
        """Numba's own version of a function from `math`, on scalars of one type."""
        scalar = from_dtype(x.dtype)
        self.context.refresh()
        lowered = self.context.get_function(function, scalar(*[scalar] * (1 + len(others))))
        return x.like(lowered(self.builder, [x.ir, *(o.ir for o in others)]))

    def fast(self, name: str, x: Value, *others: Value) -> Value | None:
        """One of these, if there is an instruction.

        `exp2` and `reciprocal` are within about 2 units in the last place. `scale` is `x * 2**n`, rounded
        once. `exponent` is `floor(log2(|x|))`, and comes with `mantissa`, which is `x` scaled into
        [0.75, 1.5), 1 for 0 and infinity, and NaN for a negative `x`. `fraction` is `x - floor(x)`, and comes
        with a `scale` that takes the floor of its `n`. `look_up` gives the byte that each byte of `x` names,
        among the same 16 lanes of the other vector.
        """
        return None

    def round_to_bfloat16(self, x: Value) -> Value | None:
        """Of a float32, if there is an instruction."""
        return None

    def round_pair(self, low: Value, high: Value, dtype: DType) -> Value | None:
        """Two float32 values as the halves of a uint32, if there is an instruction."""
        return None
