"""NVIDIA's `mma`, `ldmatrix`, `cp.async` and `prmt` in sub-groups of 32, so that no GPU is needed.

They follow the PTX manual. Copies are done at once, so a missing wait for one goes unnoticed.
"""

import dataclasses
import hashlib
from pathlib import Path

from llvmlite import ir

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.target import builder, current
from numgemm.codegen.values import Value, constant, multiply_add
from numgemm.core.dtypes import FLOAT32, INT32, UINT8, UINT16, UINT32, UINT64
from numgemm.gpu.common.runs import assign, from_words, load_words, scalars, to_words, vector, word_cells
from numgemm.gpu.cuda.mma import Mma


def _shuffle(word, lane):
    call = current().built_in("sub_group_shuffle", "jj", word.ir.type, word.ir, lane.ir, effect="convergent")
    return word.like(call)


def _outlined(name, body, *operands):
    """Calls `body` as one function, which the driver builds far sooner. It has its last operand's type."""
    caller = builder()
    if not (function := caller.module.globals.get(name)):
        signature = ir.FunctionType(operands[-1].ir.type, [x.ir.type for x in operands])
        function = ir.Function(caller.module, signature, name)
        function.calling_convention, function.linkage = "spir_func", "internal"
        function.attributes.add("noinline")
        function.attributes.add("convergent")
        variables, first = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(variables).branch(first)
        current().builder = ir.IRBuilder(first)
        result = body(*map(Value.like, operands, function.args))
        builder().ret(result.ir)
        current().builder = caller
    return operands[-1].like(caller.call(function, [x.ir for x in operands]))


@dataclasses.dataclass(frozen=True)
class EmulatedMma(Mma):
    # Kernels on disk are named by their fields, and by the package's sources only.
    source: str = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    @classmethod
    def of(cls, instruction):
        return cls(**{x.name: getattr(instruction, x.name) for x in dataclasses.fields(instruction)})

    def _add_block(self, a, b, sums):
        """Thread `4 * i + j` has word j of row i of `a` and of column i of `b`, and two sums of row i."""
        lane, totals = current().thread() % 32, [Variable(x) for x in scalars(sums)]
        for word in loop(constant(0, INT32), 4):
            left = from_words([_shuffle(a, lane // 4 * 4 + word)], self.types[1])
            for column, total in enumerate(totals):
                right = from_words([_shuffle(b, (lane % 4 * 2 + column) * 4 + word)], self.types[2])
                for x, y in zip(left, right, strict=True):
                    total.value += cast(x, sums.dtype) * cast(y, sums.dtype)
        return vector([total.value for total in totals])

    def multiply(self, sums, a, b):
        """`a`'s registers go down its blocks first, and then along K."""
        name = "mma_" + "_".join(dtype.name for dtype in self.types)
        pairs = [vector(sums[first : first + 2]) for first in range(0, len(sums), 2)]
        for index, word in enumerate(a):
            k, row = divmod(index, len(pairs))
            pairs[row] = _outlined(name, self._add_block, word, b[k], pairs[row])
        return [x for pair in pairs for x in scalars(pair)]

    def load_blocks(self, gpu, offset, transposes):
        group, place = gpu.thread() % 32 // 4, gpu.thread() % 4
        if not transposes:
            return [gpu.load_local(_shuffle(offset, group + 8 * i) + place * 4, UINT32) for i in range(4)]
        rows = [_shuffle(offset, place * 2 + (8 * i + j)) for i in range(4) for j in range(2)]
        return to_words([gpu.load_local(row + group * 2, UINT16) for row in rows])

    def start_copy(self, gpu, offset, source, size, wanted, room=16):
        with when(wanted):
            words = word_cells(UINT32, room // 4)
            with when(size == room):
                assign(words, load_words(source, UINT32, room // 4))
            for byte in range(3 if room == 4 else 0):  # Only a word is ever copied in part.
                with when((size > byte) & (size < room)):
                    words[0].value |= cast(load_words(source + byte, UINT8, 1)[0], UINT32) << 8 * byte
            gpu.store_local(offset, vector([word.value for word in words]))

    def await_copies(self, pending):
        pass

    def multiply_add_pairs(self, x, y, z):
        halves = zip(*(from_words([word], self.types[1]) for word in (x, y, z)), strict=True)
        results = [multiply_add(*(cast(x, FLOAT32) for x in terms)) for terms in halves]
        return to_words([cast(x, self.types[1]) for x in results])[0]

    def permute(self, low, high, selector):
        both, selector = cast(high, UINT64) << 32 | cast(low, UINT64), cast(selector, UINT64)
        chosen = [both >> (selector >> 4 * i & 7) * 8 & 255 for i in range(4)]
        return cast(chosen[0] | chosen[1] << 8 | chosen[2] << 16 | chosen[3] << 24, UINT32)
