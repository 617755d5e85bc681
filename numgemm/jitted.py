"""`matmul` inside `@numba.njit`: checks the shapes, allocates the result and calls the CPU back end.

Numba may cache this code with its caller's, where it outlives the process and this release. So it
holds no address and nothing of the back end, only `_SYMBOL` and the call that `cpu.callers` documents.
"""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload, register_jitable
from numba.np.numpy_support import as_dtype

from numgemm.api.functions import matmul
from numgemm.cpu.statuses import DONE, FAILED, TOO_DEEP

_SYMBOL = "numgemm_matmul_for_types_v1"
_WORD = ir.IntType(64)

# Any operand, as a stack of matrices: its address, three sizes, three strides and the size of an element.
Stack = tuple[int, int, int, int, int, int, int, int]
_STACK = types.UniTuple(types.int64, 8)


def _callers() -> Any:
    return importlib.import_module("numgemm.cpu.callers")


# It returns nothing, since ctypes would return garbage after an exception such as Ctrl-C.
@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
def _find_state(code: int, place: ctypes._Pointer[ctypes.c_int64]) -> None:
    place[0] = _callers().state_for(code)


binding.add_symbol(_SYMBOL, ctypes.cast(_find_state, ctypes.c_void_p).value)


def _as_stack(axes: tuple[int, ...]) -> Any:
    """Describes an array whose axes are the last of `axes`, out of (batch, rows, columns)."""

    def describe(typing_context: Any, x: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            sizes, strides, address, itemsize = [_WORD(1)] * 3, [_WORD(0)] * 3, _WORD(0), _WORD(0)
            if isinstance(x, types.Array):
                array = context.make_array(x)(context, builder, arguments[0])
                address, itemsize = builder.ptrtoint(array.data, _WORD), array.itemsize
                for index, axis in enumerate(axes[len(axes) - x.ndim :]):
                    sizes[axis], stride = (
                        builder.extract_value(t, index) for t in (array.shape, array.strides)
                    )
                    strides[axis] = builder.select(
                        builder.icmp_signed("==", sizes[axis], _WORD(1)), _WORD(0), stride
                    )
            elif not _is_absent(x):
                value = context.data_model_manager[x].as_data(builder, arguments[0])
                address = builder.ptrtoint(cgutils.alloca_once_value(builder, value), _WORD)
            return context.make_tuple(builder, _STACK, [address, *sizes, *strides, itemsize])

        return _STACK(x), generate

    return intrinsic(describe)


@intrinsic
def _run(typing_context: Any, code: Any, stacks: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        known = cgutils.add_global_variable(builder.module, _WORD, "numgemm_state")
        known.linkage, known.initializer = "internal", _WORD(0)
        with builder.if_then(
            cgutils.is_null(builder, builder.load_atomic(known, "acquire", 8)), likely=False
        ):
            finder = ir.FunctionType(ir.VoidType(), [_WORD, known.type])
            builder.call(
                cgutils.get_or_insert_function(builder.module, finder, _SYMBOL), [arguments[0], known]
            )
        state, status = (
            builder.load_atomic(known, "acquire", 8),
            cgutils.alloca_once_value(builder, _WORD(FAILED)),
        )
        with builder.if_then(cgutils.is_not_null(builder, state), likely=True):
            entry = ir.FunctionType(ir.VoidType(), [_WORD] * 3).as_pointer()
            places = (cgutils.alloca_once_value(builder, arguments[1]), status)
            function = builder.load(builder.inttoptr(state, entry.as_pointer()))
            builder.call(function, [state, *(builder.ptrtoint(place, _WORD) for place in places)])
        return builder.load(status)

    return types.int64(types.int64, stacks), generate


@register_jitable
def _result_sizes(a: Stack, b: Stack, bias: Stack) -> tuple[int, int, int]:
    if a[3] != b[2]:
        raise ValueError("a and b disagree on K, the axis that is summed: it is", a[3], b[2])
    if a[1] != b[1] and a[1] != 1 and b[1] != 1:
        raise ValueError("the batch axes of a and b do not broadcast: they are", a[1], b[1])
    sizes = (b[1] if a[1] == 1 else a[1], a[2], b[3])
    for axis in range(3):
        if bias[axis + 1] != 1 and bias[axis + 1] != sizes[axis]:
            raise ValueError(
                "bias does not broadcast to the result: an axis has", bias[axis + 1], sizes[axis]
            )
    return sizes


@register_jitable
def _span(x: Stack) -> tuple[int, int]:
    low = high = x[0]
    for axis in range(1, 4):
        reach = (x[axis] - 1) * x[axis + 3]
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high + x[7]


@register_jitable
def _meet(x: Stack, y: Stack) -> bool:
    first, second = _span(x), _span(y)
    return first[0] < second[1] and second[0] < first[1]


@register_jitable
def _check_out(out: Stack, sizes: tuple[int, int, int]) -> None:
    if (out[1], out[2], out[3]) != sizes:
        raise ValueError("out and the result differ in (batch, M, N)", (out[1], out[2], out[3]), sizes)
    for axis in range(1, 4):
        finer = out[7]  # what the axes of shorter or equal strides span
        for other in range(1, 4):
            if other != axis and abs(out[other + 3]) <= abs(out[axis + 3]):
                finer += (out[other] - 1) * abs(out[other + 3])
        if out[axis] > 1 and min(sizes) > 0 and abs(out[axis + 3]) < finer:
            raise ValueError(
                "out's elements may overlap each other: its strides are", (out[4], out[5], out[6])
            )


@register_jitable
def _check_status(status: int) -> None:
    if status == TOO_DEEP:
        raise ValueError("K is so long that the sums may not fit in int32: pass an int64 out")
    if status != DONE:
        raise RuntimeError("matmul did not run: compiling was interrupted, or memory ran out")


def _is_absent(x: Any) -> bool:
    return x is None or isinstance(x, types.NoneType | types.Omitted)


def _element_type(name: str, x: Any, dimensions: range, may_be_number: bool = False) -> Any:
    is_array = isinstance(x, types.Array)
    element = x.dtype if is_array else types.unliteral(x)
    is_real = isinstance(element, types.Boolean | types.Integer | types.Float)
    if not is_real or not (x.ndim in dimensions if is_array else may_be_number):
        wanted = " or ".join(map(str, dimensions))
        raise TypingError(f"inside @njit, {name} must be a real array of {wanted} dimensions, not {x}")
    return as_dtype(element)


@overload(matmul)
def _matmul(a, b, bias=None, out=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    operand_types = _element_type("a", a, range(1, 4)), _element_type("b", b, range(1, 4))
    axes = (0,) * (max(a.ndim, b.ndim) == 3) + (1,) * (a.ndim > 1) + (2,) * (b.ndim > 1)
    bias_type = None if _is_absent(bias) else _element_type("bias", bias, range(len(axes) + 1), True)
    out_type = None if _is_absent(out) else _element_type("out", out, range(len(axes), len(axes) + 1))
    if out_type is not None and not out.mutable:
        raise TypingError("out is read-only")
    try:
        code, dtype = _callers().describe_types(*operand_types, bias_type, out_type)
    except TypeError as error:
        raise TypingError(str(error)) from None
    return _implement(code, dtype.type, axes, b.ndim == 1, out_type is not None)


def _implement(
    code: int, dtype: type, axes: tuple[int, ...], b_is_column: bool, has_out: bool
) -> Callable[..., Any]:
    as_a, as_b, as_result = (
        _as_stack((0, 1, 2)),
        _as_stack((1,) if b_is_column else (0, 1, 2)),
        _as_stack(axes),
    )
    rank, (first, second, third) = len(axes), (*axes, 0, 0, 0)[:3]

    # Numba wants these to have the overload's own signature, annotations included.
    def into_new(a, b, bias=None, out=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        inputs = (as_a(a), as_b(b), as_result(bias))
        sizes = _result_sizes(*inputs)
        result = np.empty((sizes[first], sizes[second], sizes[third])[:rank], dtype)
        _check_status(_run(code, (as_result(result), *inputs)))
        return result[()]

    def into_out(a, b, bias=None, out=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        inputs, target = (as_a(a), as_b(b), as_result(bias)), as_result(out)
        _check_out(target, _result_sizes(*inputs))
        if _meet(target, inputs[0]) or _meet(target, inputs[1]) or _meet(target, inputs[2]):
            result = np.empty(out.shape, dtype)
            _check_status(_run(code, (as_result(result), *inputs)))
            for index, value in np.ndenumerate(result):
                out[index] = value
        else:
            _check_status(_run(code, (target, *inputs)))
        return out

    return into_out if has_out else into_new
