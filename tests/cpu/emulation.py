"""Runs the kernels of an instruction set that this processor lacks.

The generators run as they are. Only the dot and tile instructions are replaced, by plain vector
arithmetic written from the vendors' descriptions, and LLVM splits the wide vectors.
"""

import contextlib
import re
from unittest import mock

from numgemm.codegen.control import load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, shuffle
from numgemm.core.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8
from numgemm.cpu.machine import isa, native

_OPERAND_TYPES = {
    "vpdpbusd": (UINT8, INT8),
    "vpdpwssd": (INT16, INT16),
    "dpbf16ps": (BFLOAT16, BFLOAT16),
    "pmaddubs": (UINT8, INT8),
    "pmadd.ub": (UINT8, INT8),
    "pmadd": (INT16, INT16),
    **dict.fromkeys(("usdot", "usmmla"), (UINT8, INT8)),
    **dict.fromkeys(("sdot", "smmla"), (INT8, INT8)),
    **dict.fromkeys(("udot", "ummla"), (UINT8, UINT8)),
    **dict.fromkeys(("bfdot", "bfmmla"), (BFLOAT16, BFLOAT16)),
    "dpbssd": (INT8, INT8),
    "dpbsud": (INT8, UINT8),
    "dpbusd": (UINT8, INT8),
    "dpbuud": (UINT8, UINT8),
}


def _add_products(name, sums, a, b):
    if "mmla" in name:  # lane 2i + j takes both words of row i and of column j
        for k in range(2):
            words = shuffle(a, [k, k, 2 + k, 2 + k]), shuffle(b, [k, 2 + k, k, 2 + k])
            sums = _add_products(name.replace("mmla", "dot"), sums, *words)
        return sums
    types = next(types for key, types in _OPERAND_TYPES.items() if key in name)
    lane = FLOAT32 if BFLOAT16 in types else INT16 if "pmadd.ub" in name or "ubs.w" in name else INT32
    products = cast(a.view(types[0]), lane) * cast(b.view(types[1]), lane)
    sums = sums.view(lane)
    group = products.lanes // sums.lanes
    for k in range(group):
        sums += shuffle(products, range(k, products.lanes, group))
    return sums


class Emulator(native.CpuTarget):
    tiles = None
    words = 16  # along K in a tile of an operand

    def fast(self, name, x, *others):
        return None

    def round_to_bfloat16(self, x):
        return None

    def update(self, x, text, *operands):
        return _add_products(text, x, *operands[:2]).view(x.dtype) if operands else x

    def call(self, name, result, *arguments):
        if not name.startswith(("llvm.x86", "llvm.aarch64")):
            return super().call(name, result, *arguments)
        words = constant(0, INT32, self.unit.bytes // 4)
        given = [words.like(self.builder.bitcast(x, words.ir.type)) for x in arguments]
        return _add_products(name, *[words, *given][-3:]).ir

    def assembly(self, text, *arguments: Value):
        self.tiles = native.stack(8 * 1024) if self.tiles is None else self.tiles
        name, tiles = text.split()[0], [self.tiles + 1024 * int(n) for n in re.findall(r"%tmm(\d)", text)]
        for row in loop(0, 16) if tiles else ():
            own = tiles[-1] + row * 64
            if name == "tilezero":
                store(own, constant(0, INT32, 16))
            elif name.startswith("tileloadd"):
                register = int(text[-1])  # 4 and 5 hold rows of a, and 6 and 7 words of b
                with when(row < (self.words if register >= 6 else 16)):
                    store(
                        own,
                        load(arguments[0] + row * arguments[1], INT32, 16 if register >= 6 else self.words),
                    )
            elif name == "tilestored":
                store(arguments[0] + row * arguments[1], load(own, INT32, 16))
            else:
                for k in loop(0, self.words):
                    a, b = (
                        load(tiles[1] + row * 64 + k * 4, INT32).splat(16),
                        load(tiles[0] + k * 64, INT32, 16),
                    )
                    store(own, _add_products(name, load(own, INT32, 16), a, b))


@contextlib.contextmanager
def emulated(name):
    real = next(x for x in isa.INSTRUCTION_SETS if x.name == name)
    write_function = native.write_function

    def for_this_processor(piece, module, function_name, features):
        with mock.patch.object(Emulator, "words", getattr(piece, "trip", 64) // 4):
            write_function(piece, module, function_name, features)
        set.clear(module.get_global(function_name).attributes)

    # Its own name keeps the unit's kernels apart from the real ones in the caches.
    unit = real.unit._replace(name=f"emulated {real.unit.name}", mask_bytes=4)
    with (
        mock.patch.object(native, "CpuTarget", Emulator),
        mock.patch.object(native, "write_function", for_this_processor),
        isa.forced(real._replace(unit=unit)),
    ):
        yield
