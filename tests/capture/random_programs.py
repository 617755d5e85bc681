"""Seeded random functions of arrays, and calls of them with other sizes, strides, overlaps and numbers.

Each statement is tried in NumPy as it is written. All values stay small whole numbers, so that no order of
summing changes a result, and a fused function must give just what the plain one does.
"""

import random
import re
from typing import NamedTuple

import numpy as np

import numgemm as ng
from tests.operands import GUARD_BYTES

ERRORS = (ValueError, IndexError, TypeError, AttributeError, ArithmeticError)
LIBRARIES = {"np": np, "ng": ng, "windows": np.lib.stride_tricks.sliding_window_view}

# In a form, A, B and C are arrays of the function, and T is a part of one. Other capitals are in `_choice`.
VIEWS = """
    np.rot90(A); A.real; A.imag + 0; np.diag(A); np.atleast_2d(A); A.squeeze(); A.astype(A.dtype, copy=False)
    A[KEY]; A[KEY]; A[KEY]; A.T; np.swapaxes(A, AXIS, AXIS); np.flip(A, AXIS); A[:, None]; A[..., None]
    A.reshape(-1); A.ravel(); A.reshape(A.shape[::-1]); A.reshape(len(A), -1); A.reshape(-1, A.shape[-1])
    A[: len(A) // 2 * 2].reshape(-1, 2, *A.shape[1:]); np.broadcast_to(A, (SIZE, *A.shape)); A.flatten()
    windows(A, SMALL, axis=AXIS); np.diagonal(A, INT); np.array_split(A, 2, AXIS)[BIT]; np.moveaxis(A, 0, -1)
"""
JOINS = """
    np.tile(A, SMALL); np.repeat(A, SMALL, AXIS); np.diff(A, axis=AXIS); np.fft.fftshift(A); np.append(A, B)
    np.concatenate([A, B], AXIS); np.concatenate([A[KEY], B, A], AXIS); np.stack([A, B], AXIS)
    np.concatenate([A * 2, B + 1], AXIS); np.roll(A, INT, AXIS); np.roll(A, INT); np.roll(A, INT, AXIS) - A
    np.pad(A, SMALL); np.pad(A, (SMALL, BIT), MODE); np.pad(A, 1, constant_values=x * x)[1:]; np.tril(A, INT)
    np.roll(np.roll(A, 1, 0), INT, -1) + B; np.triu(A)
"""
GATHERS = """
    A[B.astype('int64') % len(A)]; np.take(A, B.astype('int32') % A.shape[-1] - 1, -1); A[[0, -1, 0]]
    A[B.argmax() % len(A)]
    np.take_along_axis(A, A.argmax(-1, keepdims=True), -1); A[np.arange(len(A))[::-1]]
    A[np.arange(len(A)), A[:, 0].astype('int64') % A.shape[1]]
"""
MAPS = """
    np.select([A > 1, B > 0], [A, C], A); np.round(A)
    A.conj(); np.kron(A, B); np.polyval([1, x, 2], A)
    A + B; A - B; A * B; A * B + C; A + NUMBER; NUMBER * A; -A; np.maximum(A, B); A > B; A % 5; abs(A) // 2
    np.where(A > B, C, -A); A.astype(TYPE); A.copy(); A[..., None] - B; A[:, None] * B; A + A.T
    A * len(B); A[1:] - A[:-1]; A[..., 2:] + A[..., :-2] - A[..., 1:-1]; A + np.arange(A.shape[-1])
    np.clip(A, -2, B); WHOLE(np.tanh(REAL)); WHOLE(np.exp(-abs(REAL))); (A[:, None] - B) ** 2 % 3
"""
REDUCTIONS = """
    np.trace(A); np.trace(A @ B, INT)
    np.nansum(A, AXES); np.count_nonzero(A, AXIS); A[B > 0].sum(); A.sum(AXES, where=B > 0)
    ((A @ B) - (A @ B).FOLD(AXES, keepdims=True)).FOLD(AXES); (A[:, None] * B % 5).argmax()
    A.FOLD(AXES); A.FOLD(AXES, keepdims=True); A - A.FOLD(AXES, keepdims=True); (A * B).FOLD(AXES)
    A.argmax(AXIS); A.argmin(); (A > 0).any(AXES); (A != 0).all(AXES); np.sign(A).prod(AXES)
    np.cumsum(A, AXIS); A.cumsum(); WHOLE(REAL.mean(AXES)); WHOLE(REAL.std(AXES, keepdims=True))
    A.FOLD(AXIS) + B.FOLD(AXIS); ((A[:, None] - B) ** 2).sum(-1).FOLD(AXIS); (A[..., None] * B % 3).FOLD(AXES)
    (A @ B).FOLD(AXES); ((A @ B.T) % 3).FOLD(AXIS) + (A @ B.T).FOLD(AXIS); (A[:, None] - B).argmin(AXIS)
    (A[..., None] * B % 3) @ B
"""
PRODUCTS = """
    A @ B; A @ B; A @ B.T; A.T @ A; A @ B + C; np.maximum(A @ B, 0); np.dot(A, B); np.outer(A, B)
    (A @ B) * NUMBER; (NUMBER * A) @ B; A.T @ (A @ B); (A @ B) @ C; A @ B + C @ B; (A @ B) @ A
    np.tensordot(A, B, ([AXIS], [0])); np.einsum('ij,kj->ki', A, B); np.einsum('i...,i...->...', A, B)
    np.einsum('ijk,jk->i', A, B); np.einsum('ij,jk,kl->il', A, B, C); np.einsum('ijk,ijl->kl', A, B)
    np.einsum('ij,ij,j', A, B, C)
    WHOLE(softmax(np.where(C > -3, REAL @ B.T.astype('float32') / 8, LOW)) @ B.astype('float32'))
    WHOLE(softmax(REAL @ B.T.astype('float32') * 0.125) @ B.astype('float32'))
"""
CREATIONS = """
    np.zeros_like(A); np.ones(A.shape, TYPE); np.full((SIZE, len(A)), NUMBER); np.eye(len(A)); np.arange(4.0)
"""
PRIMITIVES = """
    ng.matmul(REAL, q).FOLD(AXES); ng.matmul(A, B, bias=C, a_scale=A[..., :1]).FOLD(AXIS)
    ng.matmul(A, B); ng.matmul(A, B, bias=C, post_ops=['relu']); ng.binary('max', A, B) + 1
    ng.matmul(A, B, a_scale=x, post_ops=[ng.Binary('add', C)]) - 1; ng.sum([A, B], scales=[x, 2])
    ng.top_k(REAL, B.astype('float32'), 2)[BIT]; ng.einsum('ij,kj->ik', A, B); WHOLE(ng.softmax(REAL, AXIS))
    WHOLE(ng.rms_norm(REAL)); WHOLE(ng.attention(REAL[None], B[None], B[None], scale=0.125, causal=FLAG))
    ng.matmul(REAL, q); ng.matmul(REAL, q) * B; inner(A, B)
"""
WRITES = """
    A[B > 0] += 1; A[B > 0] = C[B > 0]; np.fill_diagonal(A, NUMBER); np.copyto(A, -B, where=C > 0)
    np.subtract(A, B, out=C, where=A > 0); np.cumsum(A[:], AXIS, out=A); np.max(A, AXIS, out=B)
    T = B; T = B[KEY]; T += B; T -= B[KEY]; T *= NUMBER; T = NUMBER; T = B + C; A[...] = A[::-1] + 0; A += B
    A -= A.FOLD(AXES, keepdims=True); A[A > B] = NUMBER; np.add(A, B, out=C); A[...] = A.T + 1; T = B @ C
    A += B @ C; A[1:] = A[:-1]; A[1:] += A[:-1]; A[INDEX] = B.FOLD(AXIS); np.matmul(A, B, out=C)
    A.fill(NUMBER); A[...] = np.roll(A, INT, AXIS); A[0], A[-1] = A[-1].copy(), A[0].copy()
    A.reshape(-1)[SLICE] = NUMBER; ng.matmul(A, B, out=C); ng.matmul(A, B, post_ops=[ng.Accumulate()], out=C)
    ng.binary('sub', A, B, out=T); ng.sum([A, B], out=C); inner(A, B, out=C)
"""
STEPS = """
    A[1:-1] = (A[2:] + A[:-2]) % 5; A[..., 1:] = np.maximum(A[..., :-1], A[..., 1:] - 1); A[0] = NUMBER
    A[...] = (np.roll(A, 1, AXIS) + B) % 4; A[1:-1, 1:-1] = (A[2:, 1:-1] - A[1:-1, :-2]) % 3; A[-1] = A[0] + 1
    A[1:] = B[:-1] + 0; B[:-1] = A[1:] % 3; A, B = B, A; A[...] = (A[::-1] - B) % 5; B = (B + A) % 4
    A[:-1] -= np.sign(A[1:]); B += A.max(0) % 2
"""


def _listed(forms):
    return [x.strip() for x in re.split("[;\n]", forms.strip())]


_VALUES = (
    [VIEWS] * 3 + [MAPS] * 4 + [REDUCTIONS] * 3 + [JOINS, PRODUCTS] * 2 + [GATHERS, CREATIONS, PRIMITIVES]
)
_THEMES = [
    [STEPS, STEPS, WRITES, WRITES, VIEWS, MAPS],
    [PRODUCTS, REDUCTIONS, REDUCTIONS, MAPS, MAPS, VIEWS],
    [REDUCTIONS, REDUCTIONS, PRODUCTS, PRIMITIVES],
    [JOINS, JOINS, VIEWS, MAPS, WRITES, REDUCTIONS],
    [PRODUCTS, PRIMITIVES, WRITES, MAPS, CREATIONS, REDUCTIONS],
]
_SHAPES = "mn mn mn mn nm nk nk mk nn mm n n m k mnk kmn m1 1n".split() + [""]
_TYPES = ["float32"] * 6 + ["float64", "int32", "int64", "int8", "float16"]
_LARGEST_KEPT, _MOST_ELEMENTS = 100, 4000

_PRELUDE = """
def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)

inner = ng.fuse(lambda x, y: np.maximum(x, y) + 1)
"""


class Call(NamedTuple):
    sizes: dict
    layout: int  # the seed of the strides
    overlaps: int
    values: int  # the seed of the elements and numbers


class Program:
    """Its arrays are the arguments a to d, and w, which is a global, as the weights q are."""

    def __init__(self, seed, calls=12, most_statements=9, scale=1):
        self.random = random.Random(seed)
        choice = self.random.choice
        usual = choice([*_TYPES, *_TYPES, "complex64", "complex64", "bool", ">f4"])
        self.inputs = {x: (choice(_SHAPES), choice([usual] * 3 + [choice(_TYPES)])) for x in "abcdw"}
        self.calls = []
        for index in range(calls):
            self.calls.append(self._call(index, scale))
        self.names, self.lines = list(self.inputs), []
        self.scope = dict(LIBRARIES)
        exec(_PRELUDE, self.scope)
        self._start()
        kinds = choice([[WRITES] * 6 + [STEPS] + _VALUES] * 2 + _THEMES)
        for _ in range(self.random.randint(2, most_statements)):
            self._add_statement(choice(kinds))
        self.results = [self._array() for _ in range(choice([1, 1, 2, 2, 3, 5]))]
        self.results[:1] = self.names[-1:]
        if self.random.random() < 0.6:
            self.results = [x for x in self.names[5:] if " ".join(self.lines).count(x) == 1] or self.results
        listed = "".join(f"{x}, " for x in self.results)
        self.is_nested = self.random.random() < 0.15
        returned = f"{{'all': [{listed}], 'none': None}}" if self.is_nested else f"({listed})"
        body = "\n".join([*self.lines, f"return {self.results[0] if self.is_single else returned}"])
        self.source = "def function(a, b, c, d, i, j, x):\n    " + body.replace("\n", "\n    ")
        exec(self.source, self.scope)
        self.function = self.scope["function"]

    @property
    def gathers(self):
        return re.search(r"take|\[\[|\[np.arange|% len", self.source) is not None

    @property
    def is_single(self):
        return len(self.results) == 1 and not self.is_nested

    def _call(self, index, scale):
        """Most of the first calls have one layout, so that a tape is recorded and then used."""
        draw = self.random
        if index < 2:
            sizes = [x * scale + index for x in (5, 7, 6)]
        else:
            sizes = [draw.randint(4 * scale, 9 * scale) for _ in "mnk"]
            if index > 5 or draw.random() < 0.1:
                sizes = [draw.choice([0, 1, 1, 2, 3, sizes[0], sizes[0], 18]) for _ in "mnk"]
        new = Call(dict(zip("mnk1", [*sizes, 1], strict=True)), *[draw.getrandbits(30) for _ in range(3)])
        if index in (7, 8):  # Only the overlaps, or only the numbers, tell these from calls that are known.
            changed = {"values": new.values} | ({"overlaps": new.overlaps} if index == 7 else {})
            return self.calls[index - 7]._replace(**changed)
        return self.calls[0]._replace(sizes=new.sizes, values=new.values) if 0 < index < 7 else new

    def arguments(self, call, extra=()):
        """The buffers, and the values by name. Each of `extra` is the shape and type of a further array."""
        layout, generator = random.Random(call.overlaps), np.random.default_rng(call.values)
        strides, shares = random.Random(call.layout), layout.choice([0, 0, 0.5, 0.9])
        wanted = [(x, [call.sizes[y] for y in axes], dtype) for x, (axes, dtype) in self.inputs.items()]
        wanted += [(index, shape, dtype.name) for index, (shape, dtype) in enumerate(extra)]
        buffers, values, room = {}, {}, 8 * max(int(np.prod(np.add(shape, 1))) for _, shape, _ in wanted[:5])
        for name, shape, dtype in wanted:
            steps, start, span = _strides(strides, shape)
            is_shared = layout.random() < (0.6 if name == 0 else 0 if type(name) is int else shares)
            key, shift = dtype if is_shared and span <= room else name, layout.choice([0, 0, 1, 3])
            if key not in buffers:
                length = max(span, room * is_shared) + 3 + 2 * GUARD_BYTES // 8
                buffers[key] = generator.integers(-3, 4, length).astype(dtype)
                if buffers[key].dtype.kind == "c":
                    buffers[key].imag = generator.integers(-2, 3, length)
            size = buffers[key].itemsize
            offset = (GUARD_BYTES // 8 + start + shift) * size
            values[name] = np.ndarray(shape, dtype, buffers[key], offset, [x * size for x in steps])
            if shape and type(name) is str and call not in self.calls[:9] and layout.random() < 0.1:
                values[name] = np.broadcast_to(values[name][:1], shape)
            twins = [x for x in [*values.values()][:-1] if (x.shape, x.dtype) == (tuple(shape), dtype)]
            if layout.random() < 0.4 and is_shared and twins:
                values[name] = twins[0] if layout.random() < 0.5 else twins[0][...]
        numbers = random.Random(call.values)
        if call not in self.calls[:6] and numbers.random() < 0.1:
            values[numbers.choice("abw")].flags.writeable = False
        depth, width = call.sizes["n"], call.sizes["k"]
        weights = generator.integers(-3, 4, (depth, width)).astype("int8")
        q = ng.Quantized(
            weights, generator.integers(1, 3, (-(-depth // 4), width)).astype("float32"), group_size=4
        )
        values |= {"i": numbers.choice([2, 3, 2, 3, -2, 0]), "j": numbers.choice([-1, -1, 1, 4]), "q": q}
        return [*buffers.values()], values | {"x": numbers.choice([2.0, -1.0, 3.0])}

    # Writing it.

    def _start(self):
        self.states = [self.scope | self.arguments(call)[1] for call in self.calls[:2]]
        self._run("\n".join(self.lines))

    def _run(self, text):
        code = compile(text, "<statement>", "exec")
        for state in self.states:
            exec(code, state)

    def _add_statement(self, forms):
        for _ in range(25):
            if forms is STEPS:
                body = "\n    ".join(self.random.choices(_listed(forms), k=self.random.randint(1, 3)))
                text = self._filled(f"for _ in range({self.random.choice([2, 3, 4, 'i'])}):\n    {body}")
            else:
                text = self._filled(self.random.choice(_listed(forms)))
            if self._add_write(text) if forms in (WRITES, STEPS) else self._add_value(text):
                return

    def _add_value(self, text):
        try:
            code = compile(text, "<value>", "eval")
            found = [eval(code, self.states[index]) for index in (0, 1)]
        except ERRORS:
            return False
        if found[0].ndim > 4 or found[1].size > _MOST_ELEMENTS * self.calls[0].sizes["m"] ** 2 // 25:
            return False
        if not all(map(_is_held, found)):
            return False
        largest = max(map(_largest, found))
        self.names.append(name := f"t{len(self.names) - len(self.inputs)}")
        self.lines.append(f"{name} = ({text}) % 7 - 3" if largest > _LARGEST_KEPT / 2 else f"{name} = {text}")
        self._run(self.lines[-1])
        return True

    def _add_write(self, text):
        try:
            for index in (0, 1):
                exec(text, state := self.states[index])
                if not all(_largest(state[x]) <= _LARGEST_KEPT for x in self.names):
                    raise OverflowError
        except ERRORS:
            if (
                index
                or "\n" in text
                or "," in text.partition("=")[0]
                or not _is_tame(self.states[0], self.names)
            ):
                self._start()
            return False
        self.lines.append(text)
        return True

    def _array(self):
        return self.random.choice(self.names[-3:] if self.random.random() < 0.5 else self.names)

    def _filled(self, form):
        arrays = {x: self._array() for x in "ABC"}
        if re.search(r"\b[AB](, B)? [-+]?=", form):  # Binding w would make it a local name.
            arrays = {key: "a" if x == "w" else x for key, x in arrays.items()}
        form = form.replace("REAL", "A.astype('float32')").replace("WHOLE(", "np.rint(3.14159 * ")
        form = re.sub(r"(?<![.\w])T\b", "A[KEY]", form)
        rank = np.ndim(self.states[0][arrays["A"]])
        return re.sub(
            r"\b([ABC]|[A-Z]{3,})\b", lambda x: arrays.get(x[0]) or str(self._choice(x[0], rank)), form
        )

    def _choice(self, word, rank):
        draw, axes = self.random, range(max(rank, 1))
        if word == "KEY":
            kinds = draw.choices(["SLICE"] * 6 + ["INDEX", "INDEX", "NEW"], k=draw.randint(1, max(rank, 1)))
            return "..., " * (draw.random() < 0.2) + ", ".join(str(self._choice(x, rank)) for x in kinds)
        if word == "SLICE":
            start, stop = (draw.choice([""] * 6 + ["1", "2", x, "i", "j"]) for x in ("-3", "-1"))
            return f"{start}:{stop}{draw.choice([''] * 6 + [':2', ':-1', ':-1', ':-2', ':3'])}"
        if word == "AXES":
            return draw.choice([None, -1, -1, 0, draw.choice(axes), tuple(draw.sample(axes, min(rank, 2)))])
        options = {
            **{
                "AXIS": [*axes, -1],
                "INT": [1, -1, 2, "i", "j"],
                "INDEX": [0, 1, -1, "i", "j"],
                "NEW": [None],
            },
            **{
                "NUMBER": [0, 2, -1, "i", "x"],
                "SMALL": [1, 2, 3],
                "SIZE": [1, 2, 3, "len(a)"],
                "BIT": [0, 1],
                "LOW": ["np.float32(-99)"],
            },
            **{"FOLD": ["sum", "sum", "max", "min"], "FLAG": [False, True], "TYPE": map(repr, _TYPES[5:])},
            "MODE": map(repr, ["edge", "wrap", "reflect", "symmetric"]),
        }
        return draw.choice([*options[word]])

    def is_exact(self, call):
        """Whether its values stay small, as they did in the first calls. One that raises may be."""
        state = self.scope | self.arguments(call)[1]
        for line in self.lines:
            try:
                if (wrapped := re.fullmatch(r"t\d+ = (.*) % 7 - 3", line)) and not _is_held(
                    eval(wrapped[1], state)
                ):
                    return False
                exec(line, state)
            except ERRORS:
                return True
            if not _is_tame(state, [x for x in self.names if x in state], 4 * _LARGEST_KEPT):
                return False
        return True


def _largest(x):
    return float(np.abs(np.asarray(x, complex)).max(initial=0))


def _is_held(x):
    return _largest(x) < {
        "float16": 500,
        "complex64": _LARGEST_KEPT / 2,
        "complex128": _LARGEST_KEPT / 2,
    }.get(x.dtype.name, 2**20)


def _is_tame(state, names, largest=_LARGEST_KEPT):
    return all(_largest(state[x]) <= largest for x in names)


def _strides(draw, shape):
    """In elements: the strides, where the first element is, and the room that all take."""
    order, is_plain = [*range(len(shape))], draw.random() < 0.5
    if not is_plain:
        draw.shuffle(order)
    steps, span, start = [0] * len(shape), 1 if is_plain else draw.choice([1, 1, 2]), 0
    for axis in reversed(order):
        steps[axis] = span
        span *= max(shape[axis], 1) + (not is_plain and draw.random() < 0.3)
        if not is_plain and draw.random() < 0.2:
            start, steps[axis] = start + steps[axis] * max(shape[axis] - 1, 0), -steps[axis]
    return steps, start, span
