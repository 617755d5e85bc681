"""oneDNN's matmul, convolution, binary, sum and reorder, bound to NumPy arrays.

Each function makes a `Primitive`; calling that computes into ``out``. All arrays of one primitive have
the same rank, but for scales and zero points, which are scalars or broadcast against their operand.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import library as c
from .library import Handle

CACHE_LINE = 64


class Eltwise(NamedTuple):
    name: str
    alpha: float = 0.0
    beta: float = 0.0


class Binary(NamedTuple):
    op: str
    operand: np.ndarray


class Accumulate(NamedTuple):
    scale: float = 1.0
    zero_point: int = 0


class Prelu(NamedTuple):
    slope: np.ndarray


PostOp = Eltwise | Binary | Accumulate | Prelu


class Blocked(NamedTuple):
    """The padded physical array of a tensor of this logical shape."""

    data: np.ndarray
    shape: tuple[int, ...]
    tag: str


class Memory(NamedTuple):
    descriptor: Any
    buffer: np.ndarray


def _tagged(shape: tuple[int, ...], dtype: np.dtype, tag: str) -> Handle:
    arguments = len(shape), c.Dims(*shape), c.DATA_TYPES[dtype.name], c.FORMAT_TAGS[tag]
    return Handle("memory_desc", "memory_desc_create_with_tag", *arguments)


def _memory(x: np.ndarray | Blocked | Memory) -> Memory:
    if isinstance(x, Memory):
        return x
    if isinstance(x, Blocked):
        return Memory(_tagged(x.shape, x.data.dtype, x.tag), x.data)
    strides = c.Dims(*(stride // x.itemsize for stride in x.strides))
    arguments = x.ndim, c.Dims(*x.shape), c.DATA_TYPES[x.dtype.name], strides
    return Memory(Handle("memory_desc", "memory_desc_create_with_strides", *arguments), x)


def _mask(shape: tuple[int, ...], rank: int) -> int:
    """The bits of the axes along which an array of this shape varies."""
    mask = 0
    for axis, size in enumerate(shape, start=rank - len(shape)):
        mask |= (size > 1) << axis
    return mask


class _Attributes:
    """A primitive's attributes, with the arrays that they need at run time."""

    def __init__(self, post_ops: Sequence[PostOp] = ()) -> None:
        self.handle = Handle("primitive_attr", "primitive_attr_create")
        self.arguments: dict[int, Memory] = {}
        chain = Handle("post_ops", "post_ops_create")
        for position, post_op in enumerate(post_ops, start=1):
            self._append(chain, post_op, c.ARG_POST_OP * position)
        c.call("primitive_attr_set_post_ops", self.handle, chain)

    def _append(self, chain: Handle, post_op: PostOp, slot: int) -> None:
        match post_op:
            case Eltwise(name, alpha, beta):
                numbers = ctypes.c_float(alpha), ctypes.c_float(beta)
                c.call("post_ops_append_eltwise", chain, c.ELTWISE_ALGORITHMS[name], *numbers)
            case Binary(op, operand):
                memory = self.arguments[slot | c.ARG_SRC_1] = _memory(operand)
                c.call("post_ops_append_binary", chain, c.BINARY_ALGORITHMS[op], memory.descriptor)
            case Accumulate(scale, zero_point):
                c.call("post_ops_append_sum", chain, ctypes.c_float(scale), zero_point, 0)
            case Prelu(slope):
                self.arguments[slot | c.ARG_WEIGHTS] = _memory(slope)
                c.call("post_ops_append_prelu", chain, _mask(slope.shape, slope.ndim))

    def quantize(self, argument: int, rank: int, scale: Any, zero_point: Any = None, mask: int = 0) -> None:
        for kind, slot, values, dtype in [
            ("scales", c.ARG_SCALES, scale, np.float32),
            ("zero_points", c.ARG_ZERO_POINTS, zero_point, np.int32),
        ]:
            if values is not None:
                values = np.asarray(values, dtype)
                c.call(
                    f"primitive_attr_set_{kind}_mask",
                    self.handle,
                    argument,
                    mask or _mask(values.shape, rank),
                )
                self.arguments[slot | argument] = _memory(values.ravel())


class Primitive:
    def __init__(self, descriptor: Handle, arguments: dict[int, Memory]) -> None:
        name = ctypes.c_char_p()
        c.call("primitive_desc_query", descriptor, c.QUERY_IMPLEMENTATION, 0, ctypes.byref(name))
        self.implementation = name.value.decode()
        self._arguments = arguments
        self._memories = {
            slot: Handle("memory", "memory_create", layout, c.engine(), ctypes.c_void_p(buffer.ctypes.data))
            for slot, (layout, buffer) in arguments.items()
        }
        table = [c.ExecArg(slot, memory.address) for slot, memory in self._memories.items()]
        primitive = Handle("primitive", "primitive_create", descriptor)
        self._execute = c.library().dnnl_primitive_execute
        self._execution = primitive, c.stream(), len(table), (c.ExecArg * len(table))(*table)

    @property
    def is_tuned(self) -> bool:
        return not self.implementation.startswith("ref")

    def __call__(self) -> None:
        # The OpenMP build returns when the work is done, so there is no stream to wait for.
        if status := self._execute(*self._execution):
            raise RuntimeError(f"dnnl_primitive_execute returned status {status}")


def _descriptor(primitive: str, *arguments: Any) -> Handle:
    return Handle("primitive_desc", f"{primitive}_primitive_desc_create", *arguments)


def reorder(x: np.ndarray | Blocked, out: np.ndarray | Blocked | Memory) -> Primitive:
    source, target = _memory(x), _memory(out)
    descriptor = _descriptor("reorder", source.descriptor, c.engine(), target.descriptor, c.engine(), None)
    return Primitive(descriptor, {c.ARG_SRC: source, c.ARG_DST: target})


def _reordered_weights(b: np.ndarray, descriptor: Handle) -> Memory:
    layout = ctypes.c_void_p(c.library().dnnl_primitive_desc_query_md(descriptor, c.QUERY_WEIGHTS, 0))
    buffer = np.empty(c.library().dnnl_memory_desc_get_size(layout) + CACHE_LINE, np.uint8)
    weights = Memory(layout, buffer[-buffer.ctypes.data % CACHE_LINE :])
    reorder(b, weights)()
    return weights


def matmul(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    *,
    bias: np.ndarray | None = None,
    a_scale: Any = None,
    b_scale: Any = None,
    out_scale: Any = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    out_zero_point: Any = None,
    post_ops: Sequence[PostOp] = (),
    reorder_weights: bool = False,
) -> Primitive:
    attributes = _Attributes(post_ops)
    attributes.quantize(c.ARG_SRC, out.ndim, a_scale, a_zero_point)
    attributes.quantize(c.ARG_WEIGHTS, out.ndim, b_scale, b_zero_point)
    attributes.quantize(c.ARG_DST, out.ndim, out_scale, out_zero_point)
    arrays = {c.ARG_SRC: a, c.ARG_WEIGHTS: b, c.ARG_BIAS: bias, c.ARG_DST: out}
    arguments = {slot: _memory(array) for slot, array in arrays.items() if array is not None}
    layouts = dict.fromkeys(arrays) | {slot: memory.descriptor for slot, memory in arguments.items()}
    if reorder_weights:
        layouts[c.ARG_WEIGHTS] = _tagged(b.shape, b.dtype, "any")
    descriptor = _descriptor("matmul", c.engine(), *layouts.values(), attributes.handle)
    if reorder_weights:
        arguments[c.ARG_WEIGHTS] = _reordered_weights(b, descriptor)
    return Primitive(descriptor, arguments | attributes.arguments)


def conv(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    bias: np.ndarray | None = None,
    a_scale: float | None = None,
    b_scale: np.ndarray | None = None,
    out_scale: float | None = None,
    a_zero_point: int | None = None,
    post_ops: Sequence[PostOp] = (),
    reorder_weights: bool = False,
) -> Primitive:
    """With numgemm's order of axes. `bias` and `b_scale` have a value for each output channel."""
    rank, b = a.ndim - 2, np.moveaxis(b, (-1, -2), (0, 1))
    b = b.reshape(groups, -1, *b.shape[1:]) if groups > 1 else b
    attributes = _Attributes(post_ops)
    attributes.quantize(c.ARG_SRC, 0, a_scale, a_zero_point)
    if b_scale is not None:
        by_output = b_scale.reshape(b.shape[: -1 - rank])
        attributes.quantize(c.ARG_WEIGHTS, by_output.ndim, by_output, mask=2**by_output.ndim - 1)
    attributes.quantize(c.ARG_DST, 0, out_scale)
    arrays = {
        c.ARG_SRC: np.moveaxis(a, -1, 1),
        c.ARG_WEIGHTS: b,
        c.ARG_BIAS: bias,
        c.ARG_DST: np.moveaxis(out, -1, 1),
    }
    arguments = {slot: _memory(array) for slot, array in arrays.items() if array is not None}
    layouts = dict.fromkeys(arrays) | {slot: memory.descriptor for slot, memory in arguments.items()}
    if reorder_weights:
        layouts[c.ARG_WEIGHTS] = _tagged(b.shape, b.dtype, "any")
    # oneDNN counts the gaps between taps.
    geometry = np.full(rank, stride), np.full(rank, dilation) - 1, *np.full((rank, 2), padding).T
    kind = c.engine(), c.FORWARD_INFERENCE, c.CONVOLUTION_DIRECT
    sizes = [c.Dims(*x.tolist()) for x in geometry]
    descriptor = _descriptor("convolution_forward", *kind, *layouts.values(), *sizes, attributes.handle)
    if reorder_weights:
        arguments[c.ARG_WEIGHTS] = _reordered_weights(b, descriptor)
    return Primitive(descriptor, arguments | attributes.arguments)


def binary(
    op: str,
    x: np.ndarray | Blocked,
    y: np.ndarray | Blocked,
    out: np.ndarray | Blocked,
    *,
    x_scale: float | None = None,
    y_scale: float | None = None,
    post_ops: Sequence[PostOp] = (),
) -> Primitive:
    attributes = _Attributes(post_ops)
    attributes.quantize(c.ARG_SRC, 0, x_scale)
    attributes.quantize(c.ARG_SRC_1, 0, y_scale)
    arguments = {c.ARG_SRC: _memory(x), c.ARG_SRC_1: _memory(y), c.ARG_DST: _memory(out)}
    layouts = [memory.descriptor for memory in arguments.values()]
    descriptor = _descriptor("binary", c.engine(), c.BINARY_ALGORITHMS[op], *layouts, attributes.handle)
    return Primitive(descriptor, arguments | attributes.arguments)


def sum(
    arrays: Sequence[np.ndarray | Blocked], scales: Sequence[float], out: np.ndarray | Blocked
) -> Primitive:
    count = len(arrays)
    sources, target = [_memory(array) for array in arrays], _memory(out)
    layouts = (ctypes.c_void_p * count)(*(source.descriptor.address for source in sources))
    factors = (ctypes.c_float * count)(*scales)
    descriptor = _descriptor("sum", c.engine(), target.descriptor, count, factors, layouts, None)
    return Primitive(descriptor, dict(enumerate(sources, start=c.ARG_MULTIPLE_SRC)) | {c.ARG_DST: target})
