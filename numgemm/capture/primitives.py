"""numgemm's own functions in a trace. Each gathers and lowers as it does outside, on stand-ins."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numgemm.calls import chain
from numgemm.calls.call import Call, Held
from numgemm.calls.placement import site_named
from numgemm.calls.post_ops import Accumulate, Binary, Eltwise, Prelu
from numgemm.capture import host, leaves
from numgemm.capture.dispatch import as_array
from numgemm.capture.dispatch import call as call_numpy
from numgemm.capture.leaves import Format, Numbers, Weights
from numgemm.capture.recipes import mapped
from numgemm.capture.recorder import Unsupported, current
from numgemm.capture.symbols import Array, Block, Number, holding, term_of, writable_node
from numgemm.containers.packed import PackedMatrix, PackedValues, sum_columns
from numgemm.core.arrays import DeviceArray, Label
from numgemm.core.dtypes import FLOATS, DType
from numgemm.core.site import Site
from numgemm.core.strides import Shape, Strides, dense
from numgemm.cpu.sites import NUMPY, NumpySite
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar, apply, hint, identity, settle
from numgemm.graph.views import Sizes
from numgemm.lowering import product, windows
from numgemm.lowering.fused.routines import Routine
from numgemm.lowering.operands import Argument, Operand
from numgemm.lowering.results import Lowering
from numgemm.ops import attention, binary, contraction, conv, indexed, normalise, top_k
from numgemm.ops import sum as sum_op
from numgemm.ops.matmul import Parts

ShapeOf = Callable[[Argument], Sizes]


def _product_shape(request: Any, shape: ShapeOf) -> Sizes:
    a, b = shape(request.a.values), shape(request.b.values)
    return (*current().broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[-1:] * (len(b) > 1))


def _convolution_shape(request: Any, shape: ShapeOf) -> Sizes:
    a, b = shape(request.a.values), shape(request.b.values)
    return (a[0], *windows.counts(request.sliding, a[1:-1], windows.window_of(request.sliding, a, b)), b[-1])


def _indexed_shape(request: Any, shape: ShapeOf) -> Sizes:
    rows = current().broadcast(shape(request.a.values)[:-1], shape(request.picks))
    return (*rows, shape(request.b.values)[-1])


def _attention_shape(request: Any, shape: ShapeOf) -> Sizes:
    q, k, v = map(shape, request.inputs[:3])
    return (*current().broadcast(q[:-3], k[:-3], v[:-3]), *(q[-3:-2] or k[-3:-2] or v[-3:-2]), q[-2], v[-1])


def _contraction_shape(request: Any, shape: ShapeOf) -> Sizes:
    sizes: dict[str, Sizes] = {}
    for _, operand, labels in request.terms:
        for label, size in zip(labels, shape(operand), strict=True):
            sizes[label] = current().broadcast(sizes.get(label, ()), (size,))
    return tuple([sizes[label][0] for label in request.labels])


class _Rule(NamedTuple):
    name: str
    shape: Callable[[Any, ShapeOf], Sizes]  # of the result, from the request
    device: int = -1  # its place among the arguments of `gather`
    on_host: tuple[int, ...] = ()  # the places of those that must be numbers there
    post_ops: int | None = None  # their place
    counts: tuple[int, ...] = ()  # the places whose integers only the kernels read, and so no trace holds


_RULES: dict[Any, _Rule] = {
    contraction.gather_matmul: _Rule("matmul", _product_shape, 12, post_ops=10),
    conv.gather: _Rule("conv", _convolution_shape, 12, post_ops=10),
    indexed.gather: _Rule("indexed_matmul", _indexed_shape, 12, post_ops=10),
    top_k.gather: _Rule(
        "top_k", lambda x, shape: (*_product_shape(x.product, shape)[:-1], x.kept), 12, (14, 15), 10
    ),
    attention.gather: _Rule("attention", _attention_shape, on_host=(5, 6, 7, 8), counts=(6, 7, 8)),
    binary.gather: _Rule("binary", lambda x, shape: current().broadcast(*map(shape, x.operands)), post_ops=6),
    sum_op.gather: _Rule("sum", lambda x, shape: shape(x.operands[0])),
    contraction.gather_einsum: _Rule("einsum", _contraction_shape),
    contraction.gather_tensordot: _Rule("tensordot", _contraction_shape),
    **{
        getattr(normalise, f"gather_{name}"): _Rule(name, lambda x, shape: shape(x.x), on_host=(4, 5))
        for name in ("softmax", "layer_norm", "rms_norm")
    },
}


class _SiteWithoutFloat64(NumpySite):
    has_float64 = False


_WITHOUT_FLOAT64 = _SiteWithoutFloat64()


class _Slot(NamedTuple):
    """Stands for an array in a template."""

    number: int


class _Count(int):
    """Stands for an integer that may change. Unlike a small `int`, each is an object of its own."""

    term: Scalar


def _as_count(x: Any) -> Any:
    if type(x) is not Number or type(hint(term := term_of(x))) is not int:
        return x
    settle(apply(operator.lt, term, 0))  # The checks look at its sign.
    (count := _Count(term.hint)).term = term
    return count


class _PackedSlots(NamedTuple):
    format: Format
    parts: tuple[Any, ...]


class _DescribedValues(PackedValues):
    __slots__ = ("lacks_sums",)

    def column_sums(self, site: Site) -> Any:
        self.lacks_sums = self.sums is None
        return self.sums


def _with_fields(op: Any, convert: Callable[[Any], Any]) -> Any:
    """Its checks have been made. Eltwise's own fields only repeat its `_numbers`."""
    fields = {name: x for name, x in vars(op).items() if name[0] == "_" or name in ("op", "operand", "slope")}
    vars(made := object.__new__(type(op))).update(mapped(convert, fields))
    return made


_POST_OPS = (Accumulate, Binary, Eltwise, Prelu)


class _Template:
    """A call's arguments, with a slot for each array, and a new object for each float that may change."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arrays: list[Array] = []
        self.floats: dict[int, Scalar] = {}
        self.weights: list[Weights] = []
        self.arguments = mapped(self._convert, tuple(arguments))

    def _convert(self, x: Any) -> Any:
        if (kind := type(x)) is Number:
            if type(hint(term := term_of(x))) is not float:
                return settle(term)
            self.floats[id(own := float.fromhex(term.hint.hex()))] = term
            return own
        if kind is _Count:
            self.floats[id(x)] = x.term
        if kind is Weights:
            self.weights.append(x)
            return _PackedSlots(x._leaf.format, tuple(map(self._convert, x._parts)))
        if kind is Label:
            return Label(map(self._convert, x))
        if kind is chain.TracedPostOp:
            return chain.TracedPostOp(x.blank, x.label, tuple(map(self._convert, x.constants)))
        if isinstance(x, _POST_OPS):
            return _with_fields(x, self._convert)
        if isinstance(x, list) and kind is not Numbers:  # One from outside the function has a stand-in.
            return [mapped(self._convert, item) for item in x]
        if kind is Array and x._weak:
            raise Unsupported("it gives numgemm a Python number that comes from an array's elements")
        if kind in (Array, Block, Numbers) or (leaves.is_leaf(x) and np.ndim(x) > 0 and not _is_weights(x)):
            self.arrays.append(as_array(x))
            return _Slot(len(self.arrays) - 1)
        if _is_weights(x):
            raise Unsupported("it packs or quantises weights itself: do that once, outside")
        return x


def _is_weights(x: Any) -> bool:
    return isinstance(x, PackedMatrix | leaves.Quantized)


def _gather(gather: Any, template: Any, arrays: dict[int, tuple[DType, Shape, Strides]], site: Site) -> Call:
    """Each stand-in's owner is its slot."""

    def stand_in(x: Any) -> Any:
        if type(x) is _Slot:
            dtype, shape, strides = arrays.get(x.number, (np.dtype(np.int32), (), ()))
            return Held(site, DeviceArray((x.number + 1) << 52, shape, strides, dtype, x.number))
        if type(x) is _PackedSlots:
            values, sums, scale, zero_point, offset = map(stand_in, x.parts)
            if x.format.kind is PackedMatrix:
                packed = object.__new__(_DescribedValues)
                packed.site, packed.data, packed.sums, packed.layout = site, values, sums, x.format.layout
                packed.shape, packed.dtype, packed.lacks_sums = values.array.shape, values.array.dtype, False
                described.append(values := packed)
            return Parts(values, scale, zero_point, x.format.group_size, offset)
        return _with_fields(x, stand_in) if isinstance(x, _POST_OPS) else x

    described: list[_DescribedValues] = []
    call = gather(*mapped(stand_in, template))
    call.repeatable = not any(x.lacks_sums for x in described)
    return call


def _key(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return type(x), *map(_key, x)
    if isinstance(x, _POST_OPS):
        return type(x), *[_key(each) for each in vars(x).values()]
    return (x.dtype, x.tobytes()) if isinstance(x, np.ndarray | np.generic) else identity(x)


class Gathered(Routine):
    traced_numbers: Sequence[Any]  # the template's objects, in the order of `numbers`

    def __init__(self, name: str, gather: Any, template: Any, slots: list[int]) -> None:
        self.name, self._gather, self._template, self._slots = name, gather, template, slots
        self.key = gather, hash(found := _key(template)), found

    def ask(
        self, operands: Sequence[Operand], shapes: list[Shape], strides: list[Strides], has_float64: bool
    ) -> tuple[Lowering, Any]:
        arrays = {
            slot: (x.dtype, shapes[x.place], strides[x.place])
            for slot, x in zip(self._slots, operands, strict=True)
        }
        call = _gather(self._gather, self._template, arrays, NUMPY if has_float64 else _WITHOUT_FLOAT64)
        shapes[: len(operands)], strides[: len(operands)] = call.shapes, call.strides
        return call.lowering, call.request

    def arguments(self, operands: Sequence[Any], numbers: Sequence[Any]) -> tuple[Any, ...]:
        """Those of `gather`, with these in the template. A matrix of weights stands for each of its parts."""
        arrays = dict(zip(self._slots, operands, strict=True))
        floats = dict(zip(map(id, self.traced_numbers), numbers, strict=True))

        def filled(x: Any) -> Any:
            if type(x) in (_Slot, _PackedSlots):
                return arrays[(x if type(x) is _Slot else x.parts[0]).number]
            if type(x) is Label:
                return Label(map(filled, x))
            return _with_fields(x, filled) if isinstance(x, _POST_OPS) else floats.get(id(x), x)

        return mapped(filled, self._template)


def _on_host(x: Any) -> Any:
    if type(x) is Array or type(x) is Block:
        return host.derive(np.ndarray.item if type(x) is Block else np.generic.item, x)
    return Label(map(_on_host, x)) if type(x) is Label else mapped(_on_host, x) if type(x) is tuple else x


def _traced_post_ops(post_ops: Any) -> Any:
    """A user's function can run only now."""
    return chain.normalise(post_ops) if isinstance(post_ops, list | tuple) else post_ops


def call(gather: Any, given: Sequence[Any]) -> Any:
    """The whole function runs on one device, and no result depends on which."""
    recorder, rule, arguments = current(), _RULES[gather], list(given)
    if arguments[rule.device] is not None:
        site_named(arguments[rule.device], NUMPY)
    arguments[rule.device] = None
    for place in rule.counts:
        arguments[place] = tuple(x) if isinstance(x := arguments[place], tuple | list) else x
    for place in rule.on_host:
        arguments[place] = _on_host(arguments[place])
    for place in rule.counts:
        arguments[place] = mapped(_as_count, arguments[place])
    if rule.post_ops:
        arguments[rule.post_ops] = _traced_post_ops(arguments[rule.post_ops])
    if gather is indexed.gather and type(arguments[-1]) not in (Array, Block) and np.ndim(arguments[-1]) == 0:
        arguments[-1] = call_numpy("full", (), arguments[-1])
    if rule.name == "sum":
        arguments[1:3] = [list(x) if type(x) is Numbers else x for x in arguments[1:3]]
    if (out := arguments[0]) is not None and type(out) is not Block:
        raise Unsupported("it has out= name an array that was not made or read by the function")

    template = _Template(arguments)
    hints = [
        (x._dtype, shape := tuple(map(hint, x._shape)), dense(shape, x._dtype.itemsize))
        for x in template.arrays
    ]
    try:
        trial = _gather(gather, template.arguments, dict(enumerate(hints)), NUMPY)
        made = [x.dtype for x in trial.program().results]
    except Exception:  # The function may catch it, and the trace then holds only where it is raised.
        for term in (*template.floats.values(), *[size for x in template.arrays for size in x._shape]):
            settle(term)
        raise
    if any(type(x) is not DeviceArray for x in trial.arrays):  # Lists of numbers have been made arrays.
        return call(gather, _with_arrays(given, trial))
    if not trial.repeatable:
        _add_sums(template.weights)
    slots = [x.owner for x in trial.arrays]  # type: ignore[union-attr]
    routine = Gathered(rule.name, gather, template.arguments, slots)
    routine.numbers = [template.floats.get(id(x), x) for x in trial.numbers]
    routine.traced_numbers = trial.numbers
    for unseen in template.floats.keys() - map(id, trial.numbers):  # It has decided something else.
        settle(template.floats[unseen])
    routine.writes = out is not None
    post_ops = arguments[rule.post_ops] if rule.post_ops else ()
    routine.overwrites = routine.writes and not any(isinstance(x, Accumulate) for x in post_ops or ())
    routine.is_row_softmax = (
        rule.name == "softmax" and trial.request.axis == -1 and made == [trial.request.x.dtype]
    )
    routine.takes_epilogue = out is None and type(trial.request) is product.Request and made[0] in FLOATS

    arrays = [template.arrays[slot] for slot in slots]
    if (
        routine.takes_epilogue
        and rule.name == "matmul"
        and all(len(trial.shape(x.values)) > 1 for x in trial.request[:2])
    ):
        of_b = [x.place for x in trial.request.b if isinstance(x, Operand)]
        routine.by_row = [i for i, x in enumerate(arrays) if len(x._shape) > 1 and i not in of_b]
    if out is not None:
        if not out._writeable:
            raise ValueError(f"out, of shape {out._shape}, is read-only")
        target = writable_node(out)
        recorder.call(routine, out._dtype, (), target, *[x._stored for x in arrays[1:]])
        return out
    shape = rule.shape(trial.request, lambda x: arrays[x.place]._shape if isinstance(x, Operand) else ())
    first = recorder.call(routine, made[0], shape, *[x._stored for x in arrays])
    others = [
        recorder.append(Node("extra", dtype, shape, (first,), i)) for i, dtype in enumerate(made[1:], 1)
    ]
    results = [holding(node, node.dtype) for node in (first, *others)]
    return tuple(results) if others else results[0]


def _with_arrays(arguments: Sequence[Any], trial: Call) -> list[Any]:
    def convert(x: Any) -> Any:
        if isinstance(x, _POST_OPS):
            return chain.map_operand(x, convert)
        if type(x) not in (list, tuple, range) or not x:
            return x
        return as_array(x) if leaves.holds_numbers(x) else type(x)(map(convert, x))

    is_sum = trial.lowering is not product.lower and len(arguments) == 5 and not isinstance(arguments[1], str)
    converted = [x if is_sum and place == 2 else convert(x) for place, x in enumerate(arguments)]
    if _key(_Template(converted).arguments) == _key(_Template(arguments).arguments):
        raise Unsupported("it gives numgemm an operand that has no fused form")
    return converted


def _add_sums(weights: Sequence[Weights]) -> None:
    """A packed matrix keeps the sums that a zero point needs, and they are then one of its parts."""
    recorder = current()
    for leaf in [x._leaf for x in weights if x._leaf.format.kind is PackedMatrix]:
        sum_columns(matrix := recorder.pool[leaf.source][leaf.place])
        recorder.must_start_again |= matrix._values.sums is not None
