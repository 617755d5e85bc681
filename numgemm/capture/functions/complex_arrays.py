"""All else on complex arrays. Most of it is linear, so the real form serves each part in turn."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.capture import primitives
from numgemm.capture.compounds import Complex, is_complex, spelled_part
from numgemm.capture.dispatch import ON_COMPLEX, NotPlain, as_any, call, implements
from numgemm.capture.functions.complex_arithmetic import paired, parts
from numgemm.capture.functions.elementwise import store
from numgemm.capture.functions.numerics import result_type
from numgemm.capture.functions.shapes import dense_ravel
from numgemm.capture.recorder import Unsupported
from numgemm.core.dtypes import BOOL, DType
from numgemm.ops import contraction, conv, indexed

Form = Callable[..., Any]


def _on_complex(names: str) -> Callable[[Form], Form]:
    return implements(*names.split(), table=ON_COMPLEX)


def _named(form: Form, arguments: Any, keywords: Any) -> dict[str, Any]:
    return inspect.signature(form).bind(*arguments, **keywords).arguments


def _part_for(dtype: Any, *values: Any) -> DType:
    if (part := spelled_part(result_type(*values) if dtype is None else dtype)) is None:
        raise Unsupported(f"it asks for the real type {dtype} of complex numbers")
    return part


def _whole_parts(a: Any, part: DType) -> tuple[Any, Any]:
    """Both have the shape. They are its own views, if it has that type."""
    if type(x := as_any(a)) is not Complex or x._real._dtype != part:
        x = paired(*parts(a, part), is_array=isinstance(x, np.ndarray))
    return x._real, x._imag


def _zipped(real: Any, imag: Any, given: Any = None) -> Any:
    if type(real) in (list, tuple):
        return type(real)([Complex(*pair) for pair in zip(real, imag, strict=True)])
    return given if given is not None and real is given._real else Complex(real, imag)


@_on_complex(
    """getitem T transpose permute_dims swapaxes matrix_transpose linalg.matrix_transpose moveaxis expand_dims
    squeeze flip flipud fliplr broadcast_to reshape flatten copy stride_tricks.sliding_window_view
    diagonal diag take take_along_axis roll split array_split vsplit hsplit dsplit tril triu tile repeat"""
)
def _rearranged(form: Form, a: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if type(x := as_any(a)) is not Complex:
        return form(a, *arguments, **keywords)
    real, imag = (form(part, *arguments, **keywords) for part in (x._real, x._imag))
    return _zipped(real, imag, x)


@_on_complex("ravel")
def _ravel(form: Form, a: Any, order: str = "C") -> Any:
    are_interleaved = (x := as_any(a))._real._storage.root is x._imag._storage.root
    return _rearranged(dense_ravel, x, order, 2 if are_interleaved else 1)


@_on_complex("atleast_1d atleast_2d atleast_3d")
def _each_rearranged(form: Form, *arrays: Any) -> Any:
    found = [_rearranged(form, x) for x in arrays]
    return found[0] if len(found) == 1 else tuple(found)


@_on_complex("broadcast_arrays")
def _broadcast(form: Form, *arrays: Any) -> Any:
    shape = form(*[as_any(x).real for x in arrays])[0].shape
    return tuple([np.broadcast_to(as_any(x), shape) for x in arrays])


_on_complex("shape ndim size")(lambda form, a, *axis, **named: form(as_any(a).real, *axis, **named))
_on_complex("any all")(lambda form, a, *rest, **named: form(as_any(a) != 0, *rest, **named))


@_on_complex("setitem")
def _setitem(form: Form, x: Any, key: Any, value: Any) -> None:
    """Writing the real parts changes no imaginary one, so those can still be read afterwards."""
    if type(x) is not Complex:
        raise Unsupported("it assigns complex numbers to a real array: assign their .real")
    value = as_any(value) if isinstance(value, list | tuple) else value
    form(x._real, key, value.real if is_complex(value) else value)
    form(x._imag, key, value.imag if is_complex(value) else 0)


@_on_complex("fill_diagonal")
def _fill_diagonal(form: Form, a: Any, val: Any) -> None:
    _setitem(lambda part, key, value: form(part, value), a, None, val)


@_on_complex("where")
def _where(form: Form, condition: Any, /, *choices: Any) -> Any:
    condition = condition != 0 if is_complex(condition) else condition
    if len(choices) != 2 or not any(is_complex(as_any(x)) for x in choices):
        return form(condition, *choices)
    part = _part_for(None, *choices)
    real, imag = (form(condition, *pair) for pair in zip(*[parts(x, part) for x in choices], strict=True))
    return paired(real, imag, is_array=True)


@_on_complex("concatenate concat stack hstack vstack dstack column_stack")
def _joined(form: Form, arrays: Any, /, *arguments: Any, dtype: Any = None, **keywords: Any) -> Any:
    part = _part_for(dtype, *(listed := [*map(as_any, arrays)]))
    sides = zip(*[_whole_parts(x, part) for x in listed], strict=True)
    return Complex(*[form(side, *arguments, **keywords) for side in sides])


_on_complex("append")(lambda form, arr, values, axis=None: call("concatenate", [arr, values], axis))


@_on_complex("pad")
def _pad(form: Form, array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if type(x := as_any(array)) is not Complex or isinstance(constant_values, list | tuple | np.ndarray):
        raise NotPlain("complex numbers")
    sides = (x._real, constant_values.real), (x._imag, constant_values.imag)
    return Complex(*[form(part, pad_width, mode, constant_values=value) for part, value in sides])


@_on_complex("sum cumsum")
def _summed(form: Form, *arguments: Any, **keywords: Any) -> Any:
    options = _named(form, arguments, keywords)
    a, out, initial = (options.pop(name, None) for name in ("a", "out", "initial"))
    if (dtype := options.pop("dtype", None)) is None and not is_complex(a := as_any(a)):
        raise NotPlain("complex numbers")
    result = Complex(*[form(x, **options) for x in _whole_parts(a, _part_for(dtype, a))])
    return store(result if initial is None else result + call("asarray", initial, result.dtype), out)


@_on_complex("mean")
def _mean(
    form: Form, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *rest: Any, **named: Any
) -> Any:
    """NumPy's complex division by the count makes a NaN of the part beside an infinite one."""
    return np.divide(_summed(form, a, axis, dtype, None, *rest, **named), 1, out=out)


@_on_complex("var")
def _variance(
    form: Form, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *rest: Any, **named: Any
) -> Any:
    if dtype is not None:
        raise Unsupported("it takes a variance of complex numbers with dtype=")
    x = as_any(a)
    real, imag = (form(part, axis, None, None, *rest, **named) for part in (x.real, x.imag))
    return np.add(real, imag, out=out)


@_on_complex("std")
def _deviation(
    form: Form, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *rest: Any, **named: Any
) -> Any:
    return np.sqrt(call("var", a, axis, dtype, None, *rest, **named), out=out)


@_on_complex("round around")
def _round(form: Form, a: Any, decimals: Any = 0, out: Any = None) -> Any:
    return store(_rearranged(form, a, decimals), out)


@_on_complex("nan_to_num")
def _nan_to_num(form: Form, x: Any, *arguments: Any, **keywords: Any) -> Any:
    return _rearranged(form, x, *arguments, **keywords)


# Products.


def _multiplied_out(product: Form, operands: Any, dtype: Any = None, out: Any = None) -> Any:
    """The sum of the real products of one part from each operand."""
    part = _part_for(dtype, *(arrays := [*map(as_any, operands)]))
    choices = [[*enumerate(_whole_parts(x, part)[: 1 + is_complex(x)])] for x in arrays]
    totals: list[Any] = [None, None]
    for chosen in itertools.product(*choices):
        turns, factors = zip(*chosen, strict=True)
        term, (is_negative, side) = product(*factors), divmod(sum(turns) % 4, 2)
        totals[side] = (
            term if totals[side] is None else totals[side] - term if is_negative else totals[side] + term
        )
    return store(paired(totals[0], call("zeros", (), part) if totals[1] is None else totals[1]), out)


_on_complex("ufunc.matmul linalg.matmul inner")(lambda form, a, b, /: _multiplied_out(form, (a, b)))
_on_complex("dot")(lambda form, a, b, out=None: _multiplied_out(form, (a, b), out=out))
_on_complex("tensordot")(
    lambda form, a, b, axes=2: _multiplied_out(functools.partial(form, axes=axes), (a, b))
)


@_on_complex("einsum")
def _einsum(
    form: Form, text: Any, /, *operands: Any, out: Any = None, dtype: Any = None, **named: Any
) -> Any:
    if not isinstance(text, str):
        raise Unsupported("it gives einsum complex numbers and lists of axes")
    for place, x in enumerate(operands if dtype is not None else ()):
        contraction.require_safe_cast(f"operands[{place}]", as_any(x).dtype, np.dtype(dtype))
    if len(operands) == 1 and out is None and dtype is None:  # The result may be a view.
        return _rearranged(functools.partial(form, text, **named), operands[0])
    return _multiplied_out(functools.partial(form, text, **named), operands, dtype, out)


@_on_complex("kron")
def _kron(form: Form, a: Any, b: Any) -> Any:
    return _multiplied_out(form, (a, b))


def numgemms_own(gather: Any, out: Any, *given: Any) -> Any:
    """Its products, which alone take complex numbers. The arguments are those of `gather`."""
    if gather is contraction.gather_einsum:
        text, operands, dtype, out_dtype, _ = given
        result = np.einsum(text, *operands, dtype=None if dtype is None else contraction.computed_type(dtype))
    elif gather is contraction.gather_tensordot:
        a, b, (axes, *_), out_dtype, _ = given
        result = np.tensordot(a, b, axes)
    elif gather in (contraction.gather_matmul, conv.gather, indexed.gather):
        a, b, bias, *rest = given
        last = [] if gather is contraction.gather_matmul else [rest.pop()]
        contraction.refuse_beside_complex(*rest)
        out_dtype = rest[-3]

        def real_product(*factors: Any) -> Any:
            return primitives.call(gather, (None, *factors, *[None] * 7, (), None, None, None, *last))

        result = _multiplied_out(real_product, (a, b)) if last and (is_complex(a) or is_complex(b)) else None
        result = result if last else np.matmul(as_any(a), b)
        if gather is indexed.gather and np.ndim(bias) > 1:
            bias = np.broadcast_to(as_any(bias), (len(b), np.shape(bias)[-1]))[as_any(last[0])]
        if not is_complex(result):
            raise TypeError("a real product takes no complex bias or out")
        if bias is not None:
            result += bias
    else:
        raise NotPlain("complex numbers")
    if out is not None and not is_complex(out):
        raise TypeError(f"out must be complex for a complex product, not {out.dtype}")
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out has the shape {out.shape}, but the result has {result.shape}")
    return store(paired(*parts(result, _part_for(out_dtype, result))), out)


# New arrays.


@_on_complex("astype")
def _astype(form: Form, a: Any, /, dtype: Any, order: str = "K", *, copy: Any = True) -> Any:
    x = as_any(a)
    if (part := spelled_part(dtype)) is None:
        return form(x != 0 if np.dtype(dtype) == BOOL else x.real, dtype)
    if not copy and type(x) is Complex and x._real._dtype == part and not x._weak:
        return x
    return paired(*parts(a, part), is_array=isinstance(x, np.ndarray))


@_on_complex("asarray asanyarray array ascontiguousarray asfortranarray")
def _converted(form: Form, a: Any, /, dtype: Any = None, *arguments: Any, **keywords: Any) -> Any:
    x = as_any(a) if dtype is None else call("astype", a, dtype, copy=False)
    return _rearranged(form, x, None, *arguments, **keywords)


@_on_complex("zeros ones empty eye identity tri arange")
def _without_imaginary_part(form: Form, *arguments: Any, **keywords: Any) -> Any:
    options = _named(form, arguments, keywords)
    part = spelled_part(options.get("dtype"))
    if part is None or any(map(is_complex, options.values())):
        raise NotPlain("complex numbers")
    return paired(*parts(form(**options | {"dtype": part}), part), is_array=True)


@_on_complex("full")
def _full(form: Form, shape: Any, fill_value: Any, dtype: Any = None, *rest: Any, **named: Any) -> Any:
    part = _part_for(dtype, fill_value)
    return Complex(*[form(shape, x, part, *rest, **named) for x in parts(fill_value, part)])
