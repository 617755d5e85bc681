"""`matmul` inside `@numba.njit`: checks the shapes, allocates the result and calls the CPU back end.

Numba may cache this code with its caller's, where it outlives the process and this release. So it
holds no address and nothing of the back end, only `_SYMBOL`, the text that describes a call, and the
call that `cpu.callers` documents.
"""

from __future__ import annotations

import ctypes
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
from numgemm.calls import chain
from numgemm.core.cache import imported
from numgemm.core.dtypes import BY_NAME, DType, parse_result
from numgemm.cpu.statuses import DONE, FAILED, TOO_DEEP

_SYMBOL, _FIRST_SYMBOL = "numgemm_matmul_for_text_v2", "numgemm_matmul_for_types_v1"
_WORD = ir.IntType(64)

# Any operand, as a stack of matrices: its address, three sizes, three strides and the size of an element.
Stack = tuple[int, int, int, int, int, int, int, int]
_STACK = types.UniTuple(types.int64, 8)


def _callers() -> Any:
    return imported("numgemm.cpu.callers")


def _signature(text: str) -> Any:
    """The text has a word for the type of each of a call's seven stacks, and then the post-ops' names."""
    words = text.split()
    out, *inputs = (None if word == "--" else BY_NAME[np.dtype(word).name] for word in words[:7])
    return _callers().Signature(out, tuple(inputs), tuple(map(chain.named_stage, words[7:])))


# It returns nothing, since ctypes would return garbage after an exception such as Ctrl-C.
@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64))
def _find_state(text: bytes, place: ctypes._Pointer[ctypes.c_int64]) -> None:
    place[0] = _callers().state_for(_signature(text.decode()))


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
def _find_state_by_code(code: int, place: ctypes._Pointer[ctypes.c_int64]) -> None:
    """For callers that the first release cached. The code has two letters each for a, b, bias and out."""
    a, b, bias, out = (code.to_bytes(8)[i : i + 2] for i in range(0, 8, 2))
    _find_state(b" ".join([out, a, b, bias, b"-- -- --"]), place)


binding.add_symbol(_SYMBOL, ctypes.cast(_find_state, ctypes.c_void_p).value)
binding.add_symbol(_FIRST_SYMBOL, ctypes.cast(_find_state_by_code, ctypes.c_void_p).value)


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


def _runner(text: str) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        known = cgutils.add_global_variable(builder.module, _WORD, "numgemm_state")
        known.linkage, known.initializer = "internal", _WORD(0)
        with builder.if_then(
            cgutils.is_null(builder, builder.load_atomic(known, "acquire", 8)), likely=False
        ):
            letters = context.insert_const_string(builder.module, text)
            finder = ir.FunctionType(ir.VoidType(), [letters.type, known.type])
            builder.call(cgutils.get_or_insert_function(builder.module, finder, _SYMBOL), [letters, known])
        state, status = (
            builder.load_atomic(known, "acquire", 8),
            cgutils.alloca_once_value(builder, _WORD(FAILED)),
        )
        with builder.if_then(cgutils.is_not_null(builder, state), likely=True):
            entry = ir.FunctionType(ir.VoidType(), [_WORD] * 3).as_pointer()
            places = (cgutils.alloca_once_value(builder, arguments[0]), status)
            function = builder.load(builder.inttoptr(state, entry.as_pointer()))
            builder.call(function, [state, *(builder.ptrtoint(place, _WORD) for place in places)])
        return builder.load(status)

    def run(typing_context: Any, stacks: Any) -> Any:
        return types.int64(stacks), generate

    return intrinsic(run)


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
def _stretches(x: Stack, batch: int, m: int, n: int) -> bool:
    return (x[1] == 1 or x[1] == batch) and (x[2] == 1 or x[2] == m) and (x[3] == 1 or x[3] == n)


@register_jitable
def _checked_sizes(inputs: tuple[Stack, ...]) -> tuple[int, int, int]:
    a, b, bias, a_scale, b_scale, out_scale = inputs
    batch, m, n = _result_sizes(a, b, bias)
    if not _stretches(a_scale, batch, m, 1):
        raise ValueError("a_scale does not broadcast to (batch, M, 1)", a_scale[1:4], (batch, m, 1))
    if not _stretches(b_scale, batch, 1, n):
        raise ValueError("b_scale does not broadcast to (batch, 1, N)", b_scale[1:4], (batch, 1, n))
    if not _stretches(out_scale, batch, m, n):
        raise ValueError("out_scale does not broadcast to (batch, M, N)", out_scale[1:4], (batch, m, n))
    return batch, m, n


@register_jitable
def _span(x: Stack) -> tuple[int, int]:
    low = high = x[0]
    for axis in range(1, 4):
        reach = (x[axis] - 1) * x[axis + 3]
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high + x[7]


@register_jitable
def _meets_any(x: Stack, others: tuple[Stack, ...]) -> bool:
    (low, high), meets = _span(x), False
    for other in others:
        start, end = _span(other)
        meets |= low < end and start < high
    return meets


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


@register_jitable
def _check_list(post_ops: list[str], names: tuple[str, ...]) -> None:
    """A list's type tells only what it held at first."""
    is_same = len(post_ops) == len(names)
    for place in range(len(names)):
        is_same = is_same and post_ops[place] == names[place]
    if not is_same:
        raise ValueError("inside @njit, post_ops must be constant, but this list was changed")


@register_jitable
def _check_nothing(post_ops: Any, names: tuple[str, ...]) -> None:
    pass


def _is_absent(x: Any) -> bool:
    return x is None or isinstance(x, types.NoneType | types.Omitted)


def _element_type(name: str, x: Any, dimensions: range, may_be_number: bool = False) -> Any:
    is_array = isinstance(x, types.Array)
    element = x.dtype if is_array else types.unliteral(x)
    is_real = isinstance(element, types.Boolean | types.Integer | types.Float)
    if not is_real or not (x.ndim in dimensions if is_array else may_be_number):
        wanted = " or ".join(map(str, dimensions))
        number = "a real number or " * may_be_number
        raise TypeError(f"{name} must be {number}a real array of {wanted} dimensions, not {x}")
    return as_dtype(element)


def _term_type(name: str, x: Any, rank: int) -> Any:
    return None if _is_absent(x) else _element_type(name, x, range(rank + 1), may_be_number=True)


def _chosen_type(out: Any, out_dtype: Any, rank: int) -> DType | None:
    held = None if _is_absent(out) else _element_type("out", out, range(rank, rank + 1))
    if held is not None and not out.mutable:
        raise TypeError("out is read-only")
    if _is_absent(out_dtype):
        return held
    if isinstance(out_dtype, types.DTypeSpec) and isinstance(out_dtype.dtype, types.Number | types.Boolean):
        given: Any = as_dtype(out_dtype.dtype)
    elif isinstance(out_dtype, types.StringLiteral):
        given = out_dtype.literal_value
    elif isinstance(out_dtype, types.Function):  # as `float` is
        given = out_dtype.typing_key
    else:
        raise TypeError(f"out_dtype must be a real type or its name as a constant, not {out_dtype}")
    dtype = parse_result("out_dtype", given)
    if dtype.kind not in "biu" and dtype.name not in ("float32", "float64"):
        raise TypeError(f"out_dtype cannot be {dtype}: Numba has no such real arrays")
    if held is not None and held != dtype:
        raise TypeError(f"out_dtype is {dtype}, but out holds {held}")
    return dtype


def _names(post_ops: Any) -> tuple[str, ...]:
    names = [None]
    if _is_absent(post_ops):
        names = []
    elif isinstance(post_ops, types.BaseTuple):
        names = [getattr(op, "literal_value", None) for op in post_ops.types]  # type: ignore[attr-defined]
    elif isinstance(post_ops, types.List):
        names = post_ops.initial_value or names
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"post_ops must be constant names, such as ('relu',), not {post_ops}")
    return tuple(map(str, chain.normalise(names)))


# Not strict, so that it can take the keywords that it refuses.
@overload(matmul, strict=False)
def _matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    out_scale: Any = None,
    post_ops: Any = None,
    **others: Any,
) -> Callable[..., Any]:
    try:
        if others:
            raise TypeError(f"matmul does not support {', '.join(others)}")
        factors = _element_type("a", a, range(1, 4)), _element_type("b", b, range(1, 4))
        is_batched = max(a.ndim, b.ndim) == 3
        axes = (0,) * is_batched + (1,) * (a.ndim > 1) + (2,) * (b.ndim > 1)
        dtypes = (
            _chosen_type(out, out_dtype, len(axes)),
            *factors,
            _term_type("bias", bias, len(axes)),
            _term_type("a_scale", a_scale, 2 + is_batched),
            _term_type("b_scale", b_scale, 2 + is_batched),
            _term_type("out_scale", out_scale, len(axes)),
        )
        names = _names(post_ops)
        text = " ".join([*("--" if dtype is None else dtype.str[1:] for dtype in dtypes), *names])
        dtype = _callers().result_type(_signature(text)).type
    except (TypeError, ValueError) as error:
        raise TypingError(f"inside @njit, {error}") from None

    run, as_matrices, as_result = _runner(text), _as_stack((0, 1, 2)), _as_stack(axes)
    as_b = _as_stack((1,)) if b.ndim == 1 else as_matrices
    check_names = _check_list if isinstance(post_ops, types.List) else _check_nothing
    rank, (first, second, third) = len(axes), (*axes, 0, 0, 0)[:3]

    def into_new(
        a: Any, b: Any, bias: Any = None, out: Any = None, out_dtype: Any = None,
        a_scale: Any = None, b_scale: Any = None, out_scale: Any = None, post_ops: Any = None,
    ) -> Any:  # fmt: skip
        check_names(post_ops, names)
        scales = as_matrices(a_scale), as_matrices(b_scale), as_result(out_scale)
        inputs = (as_matrices(a), as_b(b), as_result(bias), *scales)
        sizes = _checked_sizes(inputs)
        result = np.empty((sizes[first], sizes[second], sizes[third])[:rank], dtype)
        _check_status(run((as_result(result), *inputs)))
        return result[()]

    def into_out(
        a: Any, b: Any, bias: Any = None, out: Any = None, out_dtype: Any = None,
        a_scale: Any = None, b_scale: Any = None, out_scale: Any = None, post_ops: Any = None,
    ) -> Any:  # fmt: skip
        check_names(post_ops, names)
        scales = as_matrices(a_scale), as_matrices(b_scale), as_result(out_scale)
        inputs, target = (as_matrices(a), as_b(b), as_result(bias), *scales), as_result(out)
        _check_out(target, _checked_sizes(inputs))
        if _meets_any(target, inputs):
            result = np.empty(out.shape, dtype)
            _check_status(run((as_result(result), *inputs)))
            for index, value in np.ndenumerate(result):
                out[index] = value
        else:
            _check_status(run((target, *inputs)))
        return out

    return into_new if _is_absent(out) else into_out
