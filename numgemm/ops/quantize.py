"""The full path of `quantize`."""

from __future__ import annotations

import functools
from typing import Any

from numgemm.calls.call import Call, home_of
from numgemm.containers.quantized import unchecked
from numgemm.core.dtypes import INT4, INT8, NIBBLES, UINT4, UINT8, DType, parse
from numgemm.core.strides import as_index
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Program
from numgemm.lowering.quantization import Per, quantize


def gather(out: None, x: Any, dtype: Any, per: Per, group_size: Any, device: Any) -> Call:
    target = parse("dtype", dtype)
    if target not in (INT8, UINT8, INT4, UINT4):
        raise TypeError(f"dtype must be int8, uint8, int4 or uint4, not {target}")
    if not isinstance(per, str) or per not in ("tensor", "row", "column"):
        raise ValueError(f"per must be 'tensor', 'row' or 'column', not {per!r}")
    group_size = None if group_size is None else as_index("group_size", group_size[0], least=1)
    call = Call(home_of(x), device)
    if (source := call.array("x", x)).dtype in NIBBLES:
        raise TypeError(f"x cannot be {source.dtype}: 4-bit types are for weights only")
    call.wrap = functools.partial(unchecked, group_size)
    return call.ask(_lower, (source, target, per, group_size))


def _lower(program: Program, request: tuple[Operand, DType, Per, int | None]) -> None:
    program.results += quantize(program, *request)
