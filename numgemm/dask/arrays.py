"""`matmul`, `binary` and `sum` on Dask arrays: validated at once, and computed block by block."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from numgemm.api.lazy import any_is_lazy
from numgemm.calls import chain
from numgemm.calls.array_types import admit, is_lazy, unwrapped
from numgemm.calls.call import shape_and_type, view_as_stored
from numgemm.calls.chain import CheckedPostOp
from numgemm.calls.complex_views import is_complex
from numgemm.calls.placement import check_device_name
from numgemm.calls.post_ops import Accumulate, Binary
from numgemm.containers.blocked import BlockedArray
from numgemm.containers.packed import PackedMatrix, refuse_stack
from numgemm.containers.quantized import Quantized
from numgemm.core import product_types
from numgemm.core.dtypes import FLOAT8_E8M0, FLOAT32, DType
from numgemm.core.strides import Shape, broadcasts_to
from numgemm.dask import blocks
from numgemm.lowering.product_request import Request
from numgemm.ops.binary import result_shape
from numgemm.ops.matmul import Parts, Terms, either, gather, parts_of
from numgemm.ops.sum import check_list

# Blockwise names the result's axes by their places from the end, so that broadcast operands line up.
_M, _N, _K = -2, -1, 0
_MOST_ARGUMENTS = 64  # Dask's optimiser takes time quadratic in those of one task


class LazyProduct(NamedTuple):
    """matmul's arguments, checked and chunked. A 1-D factor has been given its matrix axis."""

    a: Any
    b: Any
    terms: Terms
    post_ops: list[CheckedPostOp]
    dtype: DType
    device: Any
    a_quantize: Any
    request: Request
    shapes: tuple[Shape, Shape]  # that the factors came with

    def with_whole_k(self) -> LazyProduct:
        a, b = self.a, self.b
        if a.numblocks[-1] > 1:
            a = a.rechunk({a.ndim - 2: "auto", a.ndim - 1: -1})
        if isinstance(b, da.Array) and b.numblocks[-2] > 1:
            b = b.rechunk({b.ndim - 2: -1, b.ndim - 1: "auto"})
        return self._replace(a=a, b=b)

    def map_blocks(
        self, name: str, function: Callable[..., Any], dtype: DType, *others: Any, width: Any = None
    ) -> Any:
        """The function of each pair of blocks, along a new first axis with an entry for each chunk of K.

        It gets a tuple of matmul's arguments, and the blocks of the `others`. `width` adjusts N's chunks.
        """
        a, b, rest = self.a, self.b, [*others, *self.terms, *map(chain.operand_of, self.post_ops)]
        right: tuple[Any, Any]
        if isinstance(b, da.Array):
            right, new_axes = (b, (*range(-b.ndim, _M), _K, _N)), None
        else:
            rest = [x.rechunk({x.ndim - 1: -1}) if shape_of(x) else x for x in rest]
            right, new_axes = (in_one_piece(b), ()), {_N: b.shape[1]}
        options = _without_operands(self.post_ops), self.dtype, self.device, self.a_quantize
        return blockwise(
            name,
            functools.partial(blocks.with_arguments, function, len(others), options),
            (_K, *range(-max(a.ndim, len(b.shape)), 0)),
            [(a, (*range(-a.ndim, _N), _K)), right, *map(aligned, rest)],
            dtype,
            adjust_chunks={_K: 1} | ({_N: width} if width else {}),
            new_axes=new_axes,
        )


def checked_product(out: Any, a: Any, b: Any, *rest: Any) -> LazyProduct:
    *given, post_ops, out_dtype, device, a_quantize = rest
    check_destination(out, device)
    post_ops = _post_ops(post_ops)
    terms = Terms(*map(chunked, Terms._fields, given))
    a, a_scale, a_zero_point = _factor("a", a, terms.a_scale, terms.a_zero_point)
    b, b_scale, b_zero_point = _factor("b", b, terms.b_scale, terms.b_zero_point)
    terms = terms._replace(
        a_scale=a_scale, a_zero_point=a_zero_point, b_scale=b_scale, b_zero_point=b_zero_point
    )
    request, dtype = _check_product(a, b, terms, post_ops, out_dtype, a_quantize)
    shapes = a.shape, b.shape

    # A 1-D factor gets its matrix axis, and so does all that is shaped like the result.
    missing = _missing_axes(*shapes)
    a, b = a[None] if _M in missing else a, b[:, None] if _N in missing else b
    expand = functools.partial(_with_axes, missing)
    terms = terms._replace(
        bias=expand(terms.bias),
        out_scale=expand(terms.out_scale),
        out_zero_point=expand(terms.out_zero_point),
    )
    post_ops = [chain.map_operand(op, expand) for op in post_ops]
    return LazyProduct(a, b, terms, post_ops, dtype, device, a_quantize, request, shapes)


def _missing_axes(a: Shape, b: Shape) -> tuple[int, ...]:
    return (_M,) * (len(a) == 1) + (_N,) * (len(b) == 1)


def matmul(*arguments: Any) -> da.Array:
    """Each of these takes the arguments of its function's `gather`."""
    product = checked_product(*arguments)
    a, b, terms, post_ops, dtype, device, a_quantize, request, shapes = product
    # No type would hold the partial sums that lose their sign, and a row is quantised as a whole.
    accumulator, needs_whole_k = (dtype, True) if a_quantize else request.accumulator(a.shape[-1])
    if needs_whole_k or not isinstance(b, da.Array) or max(a.numblocks[-1], b.numblocks[-2]) == 1:
        result = product.with_whole_k().map_blocks("matmul", blocks.product, dtype)[0]
    else:
        zero_points = Terms(a_zero_point=terms.a_zero_point, b_zero_point=terms.b_zero_point)
        bare = product._replace(terms=zero_points, post_ops=[], dtype=accumulator)
        partial_sums = bare.map_blocks("matmul", blocks.product, accumulator)
        result = _finish(add_along_k(partial_sums), terms, post_ops, request, dtype, device)
    return result[(..., *(0 if axis in _missing_axes(*shapes) else slice(None) for axis in (_M, _N)))]


def binary(
    out: Any, op: str, x: Any, y: Any, x_scale: Any, y_scale: Any, post_ops: Any, out_dtype: Any, device: Any
) -> da.Array:
    check_destination(out, device)
    post_ops = _post_ops(post_ops)
    x, y = chunked("x", x), chunked("y", y)
    shape = result_shape(shape_of(x), shape_of(y))
    operands = [chain.operand_of(post_op) for post_op in post_ops]
    for place, operand in enumerate(operands):
        if not broadcasts_to(shape_of(operand), shape):
            raise ValueError(
                f"post_ops[{place}]'s operand of shape {operand.shape} does not broadcast "
                f"to the result, {shape}"
            )
    scales = _scalar("x_scale", x_scale), _scalar("y_scale", y_scale)
    function = functools.partial(blocks.pairs, op, _without_operands(post_ops))
    return _elementwise("binary", function, [x, y, *scales, *operands], out_dtype, device)


def sum(out: Any, arrays: Sequence[Any], scales: Any, out_dtype: Any, device: Any) -> da.Array:
    check_destination(out, device)
    check_list(arrays)
    arrays = [chunked(f"arrays[{place}]", array) for place, array in enumerate(arrays)]
    for place, array in enumerate(arrays):
        if shape_of(array) != shape_of(arrays[0]):
            raise ValueError(
                f"arrays[{place}] has the shape {shape_of(array)}, but arrays[0] has {shape_of(arrays[0])}"
            )
    scales = unwrapped(scales)
    if not isinstance(scales, list | tuple | None) and len(shape_of(scales)) != 1:
        raise ValueError(f"scales must hold one number for each array, but has the shape {shape_of(scales)}")
    listed = None if scales is None else [_scalar(f"scales[{i}]", scale) for i, scale in enumerate(scales)]
    function = functools.partial(blocks.total, len(arrays), listed is not None)
    return _elementwise("sum", function, arrays + (listed or []), out_dtype, device)


def shape_of(value: Any) -> Shape:
    """In Dask's expression mode, an array has few methods and none of NumPy's functions."""
    return value.shape if isinstance(value, da.Array) else np.shape(value)


def check_destination(out: Any, device: Any) -> None:
    if device is not None:
        check_device_name(device)
    if out is not None:
        raise TypeError("out cannot be given with Dask operands, whose result is lazy: use dask.array.store")


def _post_ops(post_ops: Any) -> list[CheckedPostOp]:
    checked = []
    for place, op in enumerate(chain.normalise(post_ops)):
        if isinstance(op, Accumulate):
            raise ValueError(f"post_ops[{place}] is Accumulate, but a lazy result has no out: use Binary")
        checked.append(chain.map_operand(op, functools.partial(chunked, f"post_ops[{place}]'s operand")))
    return checked


def chunked(name: str, value: Any, takes_complex: bool = False) -> Any:
    """A Dask array; or a scalar, which keeps its Python type and so stays weak."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, PackedMatrix | BlockedArray):
        raise TypeError(f"{name} cannot be a {type(value).__name__} beside Dask arrays: pass a plain array")
    site, value = admit(name, value)
    if site.device != "cpu":
        raise TypeError(f"{name} is on {site.device}, but Dask's blocks are on the host: copy it there first")
    if isinstance(value, list | tuple) and any_is_lazy(value):
        return da.stack([da.asarray(chunked(f"an item of {name}", x, takes_complex)) for x in value])
    is_exempt = takes_complex and is_complex(value)
    if not isinstance(value, da.Array):
        host = np.asarray(value) if is_exempt else site.download(view_as_stored(name, value)[1])
        if isinstance(value, np.memmap) and host.ndim:  # `from_array` would copy it
            return da.from_delayed(dask.delayed(host, traverse=False), host.shape, host.dtype)
        return da.from_array(host, chunks=-1) if host.ndim else host[()]
    if any(map(math.isnan, value.shape)):
        raise ValueError(f"{name} has the unknown shape {value.shape}: call its compute_chunk_sizes()")
    if not is_exempt:
        shape_and_type(name, value)  # refuses blocks of a type that the workers would
    # Dask misaligns an axis of one element or none if it has several chunks, as filtering can leave.
    for axis, sizes in enumerate(value.chunks):
        if len(sizes) > 1 and value.shape[axis] <= 1:
            value = value.rechunk({axis: (value.shape[axis],)})
    return value


def _scalar(name: str, value: Any) -> Any:
    scale = chunked(name, value)
    if math.prod(shape_of(scale)) != 1:
        raise ValueError(f"{name} must be a scalar, not an array of shape {scale.shape}")
    return scale[(0,) * scale.ndim] if isinstance(scale, da.Array) else scale


def _factor(name: str, factor: Any, scale: Any, zero_point: Any) -> tuple[Any, Any, Any]:
    """The values, scale and zero point. Weights that are packed, grouped or offset stay in one piece."""
    values, own_scale, own_zero_point, group_size, offset = parts_of(name, factor)
    if name == "b" and (isinstance(factor, PackedMatrix) or group_size or offset is not None):
        if isinstance(factor, PackedMatrix):
            refuse_stack(name, factor.shape)
        if len(factor.shape) != 2:
            raise ValueError(
                f"beside Dask arrays, a b with groups or an offset must be 2-D, not of shape {factor.shape}"
            )
        return factor, scale, zero_point
    if offset is not None:
        raise ValueError(f"{name} has an offset, which only b can have: pass {name}'s dequantize()")
    scale, zero_point = (
        either(name, "scale", own_scale, scale),
        either(name, "zero_point", own_zero_point, zero_point),
    )
    if group_size is not None:
        raise ValueError(f"group_size={group_size} is only for b, but {name} has it")
    return (
        chunked(name, values),
        chunked(f"{name}_scale", scale),
        chunked(f"{name}_zero_point", zero_point),
    )


def _with_axes(missing: tuple[int, ...], term: Any) -> Any:
    for axis in reversed(missing):
        term = term[(..., None) + (slice(None),) * (-axis - 1)] if len(shape_of(term)) >= -axis else term
    return term


def stand_in(value: Any, shape: Shape | None = None) -> Any:
    """An array that describes a Dask array, and takes no memory."""
    if not isinstance(value, da.Array):
        return value
    return np.broadcast_to(np.zeros((), value.dtype), value.shape if shape is None else shape)


def _check_product(
    a: Any, b: Any, terms: Terms, post_ops: list[CheckedPostOp], out_dtype: Any, a_quantize: Any
) -> tuple[Request, DType]:
    """Validates the whole product, and gives its description and its result's type."""
    if isinstance(b, PackedMatrix):  # which may lie on another device
        b = parts_of("b", b)._replace(values=np.broadcast_to(np.zeros((), b.dtype), b.shape))
    elif isinstance(b, Quantized):
        b = Parts(*[stand_in(unwrapped(x)) if is_lazy(x) else x for x in parts_of("b", b)])
    rest = (
        *map(stand_in, terms),
        [chain.map_operand(op, stand_in) for op in post_ops],
        out_dtype,
        "cpu",
        a_quantize,
    )
    call = gather(None, stand_in(a), stand_in(b), *rest)
    return call.request, call.program().results[0].dtype


def in_one_piece(b: Any) -> da.Array:
    if not any_is_lazy([b]):
        return da.from_array(blocks.boxed(b), (), name=False)
    whole = dask.delayed(Quantized)(*map(unwrapped, parts_of("b", b)))
    return da.from_delayed(dask.delayed(blocks.boxed)(whole), (), object)


def add_along_k(partial_sums: da.Array, axes: int = 1) -> da.Array:
    """Over so many of the first axes, which have one element in each chunk."""
    # Dask's own sum would first concatenate the blocks that it adds.
    options = {
        "axis": tuple(range(axes)),
        "keepdims": True,
        "dtype": partial_sums.dtype,
        "concatenate": False,
    }
    total = da.reduction(partial_sums, blocks.add, blocks.add, meta=partial_sums._meta, **options)
    return total[(0,) * axes]


def _as_operand(term: Any) -> Any:
    """A post-op refuses the type that is only for scales."""
    return term.astype(FLOAT32) if hasattr(term, "dtype") and term.dtype == FLOAT8_E8M0 else term


def _finish(
    total: da.Array, terms: Terms, post_ops: list[CheckedPostOp], request: Request, dtype: DType, device: Any
) -> da.Array:
    """Steps 2 to 5 of `matmul`, on the sums over all of K."""
    before: list[Any] = [("mul", terms.a_scale), ("mul", terms.b_scale), ("add", terms.bias)]
    after: list[Any] = [("div", terms.out_scale), ("add", terms.out_zero_point)]
    first, last = (
        [Binary(op, _as_operand(x)) for op, x in steps if x is not None] for steps in (before, after)
    )
    steps = [*first, *post_ops, *last]
    if not steps and dtype == total.dtype:
        return total
    function: Callable[..., Any]
    if request.is_exact:
        function = functools.partial(blocks.exact_epilogue, dtype, device)
        arguments = [total, terms.bias, terms.out_zero_point]
    else:
        usual = product_types.epilogue_float(request.a.values.dtype, request.b.values.dtype)
        function = functools.partial(blocks.float_epilogue, _without_operands(steps), usual, dtype, device)
        arguments = [total, *map(chain.operand_of, steps)]
    return blockwise("epilogue", function, aligned(total)[1], [*map(aligned, arguments)], dtype)


def _elementwise(
    name: str, function: Callable[..., Any], arguments: list[Any], out_dtype: Any, device: Any
) -> da.Array:
    # A call on empty arrays checks the types and finds the result's.
    dtype = function(
        *(stand_in(x, (0,) * min(len(shape_of(x)), 1)) for x in arguments), out_dtype=out_dtype
    ).dtype
    function = functools.partial(function, out_dtype=dtype, device=device)
    axes = tuple(range(-max(len(shape_of(x)) for x in arguments), 0))
    if len(arguments) <= _MOST_ARGUMENTS:
        return blockwise(name, function, axes, [*map(aligned, arguments)], dtype)
    places: dict[tuple[DType, Shape], list[int]] = {}
    for place, x in enumerate(arguments):
        if isinstance(x, da.Array):
            places.setdefault((x.dtype, x.shape), []).append(place)
    stacks = [
        (da.stack([arguments[place] for place in alike]).rechunk({0: -1}), (axis, *range(-len(shape), 0)))
        for axis, ((_, shape), alike) in enumerate(places.items())
    ]
    scalars = [None if isinstance(x, da.Array) else x for x in arguments]
    function = functools.partial(blocks.unstacked, function, scalars, list(places.values()))
    return blockwise(name, function, axes, stacks, dtype, concatenate=True)


def aligned(value: Any) -> tuple[Any, Any]:
    return value, tuple(range(-value.ndim, 0)) if isinstance(value, da.Array) else None


def blockwise(
    name: str,
    function: Callable[..., Any],
    axes: tuple[int | str, ...],
    arguments: list[tuple[Any, Any]],
    dtype: DType,
    **options: Any,
) -> da.Array:
    return da.blockwise(
        functools.partial(blocks.on_one_thread, function),
        axes,
        *(item for pair in arguments for item in pair),
        token=f"numgemm-{name}",
        dtype=dtype,
        meta=np.empty((0,) * len(axes), dtype),
        **options,
    )


def _without_operands(post_ops: Sequence[CheckedPostOp]) -> list[CheckedPostOp]:
    return [chain.map_operand(op, lambda _: None) for op in post_ops]
