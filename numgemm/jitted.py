"""`matmul` inside `@numba.njit`: checks the shapes, allocates the result and calls the CPU back end.

Numba may cache this code with its caller's, where it outlives the process. So it holds no address, only
the text that describes a call, by which it asks for the state that `cpu.callers` documents.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload, register_jitable
from numba.np.numpy_support import as_dtype

from numgemm.api import njit_caches
from numgemm.api.functions import matmul
from numgemm.calls import chain
from numgemm.core.cache import imported
from numgemm.core.dtypes import BY_NAME, DType, parse_result
from numgemm.cpu.statuses import NO_MEMORY, RAISED, TOO_DEEP

_WORD = ir.IntType(64)

# Any operand, as a stack of matrices: its address, three sizes, three strides and the size of an element.
Stack = tuple[int, int, int, int, int, int, int, int]
_STACK = types.UniTuple(types.int64, 8)

njit_caches.reject_stale_callers()


def _callers() -> Any:
    return imported("numgemm.cpu.callers")


def _signature(words: list[str]) -> Any:
    """From a word for the type of each of a call's seven stacks, and then the post-ops' names."""
    out, *inputs = (None if word == "--" else BY_NAME[np.dtype(word).name] for word in words[:7])
    return _callers().Signature(out, tuple(inputs), tuple(map(chain.named_stage, words[7:])))


def _state_for(text: str) -> int:
    mark, *words = text.split()
    if mark != njit_caches.mark():
        raise RuntimeError(
            "this function was compiled with another version of numgemm: import numgemm before calling it, "
            "or delete Numba's cache, the .nbi and .nbc files in __pycache__ or NUMBA_CACHE_DIR"
        )
    return _callers().state_for(_signature(words))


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


def _ask_python(context: Any, builder: ir.IRBuilder, text: str, known: ir.Value) -> None:
    """Stores the state in `known`, or leaves Python's error set."""
    python = context.get_python_api(builder)
    held = python.gil_ensure()
    name = context.insert_const_string(builder.module, __name__)
    importer = ir.FunctionType(python.pyobj, [name.type])
    module = builder.call(
        cgutils.get_or_insert_function(builder.module, importer, "PyImport_ImportModule"), [name]
    )
    with builder.if_then(cgutils.is_not_null(builder, module)):
        argument = python.string_from_string(context.insert_const_string(builder.module, text))
        state = python.call_method(module, _state_for.__name__, [argument])
        with builder.if_then(cgutils.is_not_null(builder, state)):
            builder.store_atomic(python.long_as_longlong(state), known, "release", 8)
        for each in (state, argument, module):
            python.decref(each)
    python.gil_release(held)


def _runner(text: str) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def return_pythons_error(if_true: ir.Value) -> None:
            with builder.if_then(if_true, likely=False):
                context.call_conv.return_exc(builder)

        known = cgutils.add_global_variable(builder.module, _WORD, "numgemm_state")
        known.linkage, known.initializer = "internal", _WORD(0)
        with builder.if_then(
            cgutils.is_null(builder, builder.load_atomic(known, "acquire", 8)), likely=False
        ):
            _ask_python(context, builder, f"{njit_caches.mark()} {text}", known)
        state = builder.load_atomic(known, "acquire", 8)
        return_pythons_error(cgutils.is_null(builder, state))
        dispatch = ir.FunctionType(_WORD, [_WORD] * 2).as_pointer()
        stacks = builder.ptrtoint(cgutils.alloca_once_value(builder, arguments[0]), _WORD)
        status = builder.call(builder.load(builder.inttoptr(state, dispatch.as_pointer())), [state, stacks])
        return_pythons_error(builder.icmp_signed("==", status, _WORD(RAISED)))
        return status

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
    if status == NO_MEMORY:
        raise MemoryError("there is no memory left for matmul's scratch")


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
        dtype = _callers().result_type(_signature(text.split())).type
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
