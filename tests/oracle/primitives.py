"""matmul, binary, sum, quantize and blocked layouts, with numgemm's signatures."""

import functools
import operator
import re

import numpy as np

from tests import specs

from . import dtypes
from .bounds import STEP, Approx, Expected, to_float64
from .dtypes import FLOATS, bits, name_of
from .post_ops import BINARY_OPS, COMPARISONS, apply_post_ops, combine

quietly = np.errstate(all="ignore")


def _plain(x):
    """The NumPy array or Python scalar behind a spec that only says where or how it is stored."""
    match x:
        case specs.Packed():
            return x.matrix
        case specs.Blocked() | specs.OnHost():
            return x.array
    return x


def _is_integer(x):
    return np.asarray(x).dtype.name not in FLOATS


def _python_ints(x):
    return np.asarray(x).astype(object) + np.zeros((), object)  # adding 0 turns bools into ints


def _wrap(integers, name):
    low, high = dtypes.limits(name)
    flat = np.array([int(x) for x in np.ravel(integers)], object)
    return ((flat - low) % (high - low + 1) + low).reshape(np.shape(integers))


def _requested(out, out_dtype):
    if out is not None:
        return _plain(out).dtype.name
    return None if out_dtype is None else name_of(out_dtype)


def _unpack(operand, scale, zero_point):
    operand = _plain(operand)
    if isinstance(operand, specs.Quantized):
        return operand.values, operand.scale, operand.zero_point, operand.group_size
    return np.asarray(operand), _plain(scale), _plain(zero_point), None


def _by_row(per_group, group_size, rows):
    per_group = np.atleast_2d(to_float64(per_group))
    return per_group[..., np.minimum(np.arange(rows) // group_size, per_group.shape[-2] - 1), :]


def _integer_product(a, a_zero_point, b, b_zero_point, wraps_in):
    """The true sums, wrapped in the type `wraps_in`; or with None, only where they pass 64 bits."""
    if bits(a.dtype.name) <= 8 and bits(b.dtype.name) <= 8:
        # Every partial sum is far below 2^53, so float64 is exact, and much faster than NumPy's integers.
        a, b = to_float64(a) - to_float64(a_zero_point), to_float64(b) - to_float64(b_zero_point)
        return (a @ b).astype(np.int64)
    if wraps_in is not None:
        a = a.astype(np.uint64) - np.asarray(a_zero_point).astype(np.uint64)
        b = b.astype(np.uint64) - np.asarray(b_zero_point).astype(np.uint64)
        return (a @ b).astype(wraps_in).astype(object)
    true = (_python_ints(a) - _python_ints(a_zero_point)) @ (_python_ints(b) - _python_ints(b_zero_point))
    is_signed = dtypes.is_signed(a.dtype.name) or dtypes.is_signed(b.dtype.name)
    return np.where((true < 0) | is_signed, _wrap(true, "int64"), _wrap(true, "uint64"))


def _for_result(real, result):
    return "float64" if result in ("float64", "int64", "uint64") else real


def _float_product(a, a_zero_point, b, b_zero_point, group_scale, accumulator, offset=0.0):
    a, a_zero_point, b, b_zero_point = map(to_float64, (a, a_zero_point, b, b_zero_point))
    # A kernel may take the zero points off afterwards, through row and column sums.
    magnitude = (abs(a) + abs(a_zero_point)) @ ((abs(b) + abs(b_zero_point)) * abs(group_scale) + abs(offset))
    return Approx.dot(a - a_zero_point, (b - b_zero_point) * group_scale + offset, magnitude, accumulator)


def _or_zero(x):
    return 0 if x is None else x


@quietly
def matmul(
    a,
    b,
    *,
    bias=None,
    a_scale=None,
    b_scale=None,
    out_scale=None,
    a_zero_point=None,
    b_zero_point=None,
    out_zero_point=None,
    post_ops=(),
    out_dtype=None,
    out=None,
):
    offset = getattr(_plain(b), "offset", None)
    a, a_scale, a_zero_point, _ = _unpack(a, a_scale, a_zero_point)
    b, b_scale, b_zero_point, group_size = _unpack(b, b_scale, b_zero_point)
    out_scale, out_zero_point = _plain(out_scale), _plain(out_zero_point)
    a_type, b_type, k = a.dtype.name, b.dtype.name, a.shape[-1]
    accumulator = dtypes.accumulator(a_type, b_type, k, a_zero_point is not None, b_zero_point is not None)
    requested = _requested(out, out_dtype)
    if accumulator not in FLOATS and (group_size is not None or offset is not None):
        accumulator = "float32"  # whose bound also covers integer sums that are scaled afterwards
    terms = [x for x in (bias, out_zero_point) if x is not None]
    plain = not terms and not post_ops and a_zero_point is None and b_zero_point is None
    a_zero_point, b_zero_point = _or_zero(a_zero_point), _or_zero(b_zero_point)

    vector_axes = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    a, b = (a[None] if a.ndim == 1 else a), (b[:, None] if b.ndim == 1 else b)

    if accumulator in FLOATS:
        group_scale = 1.0
        if group_size is not None:
            group_scale, b_scale = _by_row(b_scale, group_size, k), None
            b_zero_point = _by_row(b_zero_point, group_size, k) if np.ndim(b_zero_point) else b_zero_point
            offset = None if offset is None else _by_row(offset, group_size, k)
        elif offset is not None:
            group_scale, b_scale, offset = to_float64(b_scale), None, to_float64(offset)
        x = _float_product(a, a_zero_point, b, b_zero_point, group_scale, accumulator, _or_zero(offset))
        default = dtypes.float_result(a_type, b_type, accumulator)
        x.real = _for_result(x.real, requested)
    else:
        unscaled = a_scale is None and b_scale is None and out_scale is None
        exact = unscaled and all(map(_is_integer, terms)) and all(_adds_integers(op, out) for op in post_ops)
        wraps = max(bits(a_type), bits(b_type)) == 64 or (exact and requested in (None, accumulator))
        product = _integer_product(a, a_zero_point, b, b_zero_point, accumulator if wraps else None)
        if exact:
            terms += [np.asarray(_python_ints(out) - op.zero_point, object) for op in post_ops]
            total = product.squeeze(vector_axes)
            if terms:
                total = np.asarray(functools.reduce(operator.add, map(_python_ints, [total, *terms])), object)
            default = "bool" if plain and a_type == b_type == "bool" else accumulator
            return Expected.exactly(total, requested or default)
        default = "float64" if max(bits(a_type), bits(b_type)) > 8 else "float32"
        x = Approx.of(product, _for_result(default, requested))

    for scale in (a_scale, b_scale):
        if scale is not None:
            x = x.apply(np.multiply, scale)
    x = Approx(x.value.squeeze(vector_axes), x.error.squeeze(vector_axes), x.real)
    if bias is not None:
        x = x.apply(np.add, bias)
    x = apply_post_ops(x, post_ops, out)
    if out_scale is not None:
        x = combine("div", x, Approx.of(out_scale, x.real))
    if out_zero_point is not None:
        x = x.apply(np.add, out_zero_point)
    return Expected.near(x, requested or default)


def _adds_integers(op, out):
    return isinstance(op, specs.Accumulate) and op.scale == 1 and _is_integer(out)


def _elementwise_types(operands, result):
    """The promoted type, and the float type that the work is done in."""
    names = sorted((x.dtype.name for x in operands if hasattr(x, "dtype")), key=dtypes.FLOAT8S.__contains__)
    scalars = [x for x in operands if not hasattr(x, "dtype")]
    promoted = functools.reduce(dtypes.promote_weak, scalars, functools.reduce(dtypes.promote, names))
    wide = any(name == "float64" or (name not in FLOATS and bits(name) >= 32) for name in names)
    # A Python float beside narrow integers promotes to float64, and such a result has its precision.
    wide = wide or promoted == (result or promoted) == "float64"
    return promoted, "float64" if wide else "float32"


def _store_integers(total, promoted, dtype):
    total = _python_ints(total)
    return Expected.exactly(
        np.asarray(_wrap(total, promoted) if bits(promoted) == 64 else total, object), dtype
    )


def _scaled(x, scale, real):
    x = Approx.of(x, real)
    return x if scale is None else x.apply(np.multiply, _plain(scale))


def _compare(op, x, y):
    """NumPy 2's answers, on any version of it."""
    names = [v.dtype.name for v in (x, y) if hasattr(v, "dtype")]
    if not any(isinstance(v, float) for v in (x, y)) and not any(name in FLOATS for name in names):
        return np.asarray(getattr(operator, op)(_python_ints(x), _python_ints(y)), bool)
    # Promotion is exact or ends in float64, so only a Python scalar can be rounded to less.
    scalar_type = dtypes.dtype(names[0] if names[0] in FLOATS else "float64").type
    stays = [
        hasattr(v, "dtype") or np.isnan(scalar_type(float(v))) for v in (x, y)
    ]  # as 1e3 is in float8_e4m3fn
    x, y = (to_float64(v if kept else scalar_type(float(v))) for v, kept in zip((x, y), stays, strict=True))
    return np.asarray(COMPARISONS[op](x, y))


@quietly
def binary(op, x, y, *, x_scale=None, y_scale=None, post_ops=(), out_dtype=None, out=None):
    x, y, requested = _plain(x), _plain(y), _requested(out, out_dtype)
    if op in COMPARISONS and x_scale is None and y_scale is None and not post_ops:
        return Expected.exactly(_compare(op, x, y).astype(np.int64), requested or "bool")
    promoted, real = _elementwise_types(
        [x, y], requested or ("bool" if op in COMPARISONS and not post_ops else None)
    )
    real = _for_result(real, requested)
    exact = promoted not in FLOATS and x_scale is None and y_scale is None and not post_ops and op != "div"
    if op in COMPARISONS and not post_ops:
        default = "bool"
    else:
        default = promoted if exact or promoted in FLOATS else real
    if exact:
        x, y = (np.asarray(_python_ints(v), object) for v in (x, y))
        return _store_integers(np.asarray(BINARY_OPS[op](x, y), object), promoted, requested or default)
    result = combine(op, _scaled(x, x_scale, real), _scaled(y, y_scale, real))
    return Expected.near(apply_post_ops(result, post_ops, _plain(out)), requested or default)


@quietly
def sum(arrays, scales=None, *, out_dtype=None, out=None):
    arrays, requested = [_plain(x) for x in arrays], _requested(out, out_dtype)
    promoted, real = _elementwise_types(arrays, None)
    real = _for_result(real, requested)
    if promoted not in FLOATS and scales is None:
        total = functools.reduce(operator.add, map(_python_ints, arrays))
        return _store_integers(np.asarray(total, object), promoted, requested or promoted)
    scales = [None] * len(arrays) if scales is None else scales
    terms = [_scaled(x, scale, real) for x, scale in zip(arrays, scales, strict=True)]
    total = functools.reduce(functools.partial(combine, "add"), terms)
    return Expected.near(total, requested or (promoted if promoted in FLOATS else real))


@quietly
def quantization(x, dtype, per, group_size=None):
    """The scales that `quantize` must find, and the least value of each slice, or 0."""
    x = to_float64(x)
    if group_size is None:
        axis = {"tensor": None, "row": -1, "column": -2}[per]
        low, high = (extreme(x, axis, initial=0, keepdims=per != "tensor") for extreme in (np.min, np.max))
    else:
        starts = np.arange(0, len(x), group_size)
        low, high = (extreme(extreme.reduceat(x, starts), 0) for extreme in (np.minimum, np.maximum))
    span = np.maximum(high, -low) if dtypes.is_signed(dtype) else high - low
    scale = np.where(span == 0, 1.0, np.where(np.isfinite(span), span / dtypes.largest(dtype), np.nan))
    error = np.where(np.isfinite(scale) & (span != 0), 2 * STEP["float32"] * scale, 0.0)
    return Expected.near(Approx(scale, error, "float32"), "float32"), low


@quietly
def quantized_values(x, dtype, scale, zero_point=None, group_size=None):
    """`x / scale + zero_point`, stored as `dtype`."""
    scale, zero_point = _spread(len(np.atleast_1d(x)), scale, zero_point, group_size)
    x = combine("div", Approx.of(x, "float32"), Approx.of(scale, "float32"))
    return Expected.near(x.apply(np.add, zero_point), dtype)


@quietly
def dequantize(q):
    scale, zero_point = _spread(len(q.values), q.scale, q.zero_point, q.group_size)
    shifted = Approx.of(to_float64(q.values) - to_float64(zero_point), "float32")
    x = shifted.apply(np.multiply, scale)
    if q.offset is not None:
        x = x.apply(np.add, _spread(len(q.values), q.offset, None, q.group_size)[0])
    return Expected.near(x, "float32")


def _spread(rows, scale, zero_point, group_size):
    if group_size is not None:
        scale = _by_row(scale, group_size, rows)
        zero_point = None if zero_point is None else _by_row(zero_point, group_size, rows)
    return scale, _or_zero(zero_point)


LAYOUT_ALIASES = {
    "nChw8c": "aBcd8b",
    "nChw16c": "aBcd16b",
    "nCdhw16c": "aBcde16b",
    "NChw16n16c": "ABcd16a16b",
}


def blocked_data(x, layout):
    """The zero-padded physical array of `x` in one of oneDNN's blocked layouts."""
    blocks = {
        "ab".index(axis): int(n) for n, axis in re.findall(r"(\d+)([ab])", LAYOUT_ALIASES.get(layout, layout))
    }
    outer = [-(-n // blocks.get(axis, 1)) for axis, n in enumerate(x.shape)]
    data = np.zeros((*outer, *blocks.values()), x.dtype)
    index = np.indices(x.shape)
    outer_index = [i // blocks.get(axis, 1) for axis, i in enumerate(index)]
    data[(*outer_index, *(index[axis] % n for axis, n in blocks.items()))] = x
    return data
