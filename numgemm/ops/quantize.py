"""The full path of `quantize`."""

from __future__ import annotations

import functools
from typing import Any

from numgemm.calls.call import Call, home_of
from numgemm.containers.quantized import unchecked
from numgemm.core.dtypes import (
    FLOAT4,
    FLOAT8_E4M3,
    FLOAT8_E5M2,
    INT4,
    INT8,
    UINT4,
    UINT8,
    DType,
    parse,
    require_use,
)
from numgemm.core.strides import as_index
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Program
from numgemm.lowering.quantization import Per, quantize

_TARGETS = (INT8, UINT8, INT4, UINT4, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT4)


def gather(out: None, x: Any, dtype: Any, per: Per, group_size: Any, device: Any) -> Call:
    target = parse("dtype", dtype)
    if target not in _TARGETS:
        raise TypeError(f"dtype must be one of {', '.join(map(str, _TARGETS))}, not {target}")
    if not isinstance(per, str) or per not in ("tensor", "row", "column"):
        raise ValueError(f"per must be 'tensor', 'row' or 'column', not {per!r}")
    group_size = None if group_size is None else as_index("group_size", group_size[0], least=1)
    call = Call(home_of(x), device)
    require_use("x", (source := call.array("x", x)).dtype)
    call.wrap = functools.partial(unchecked, group_size)
    return call.ask(_lower, (source, target, per, group_size))


def _lower(program: Program, request: tuple[Operand, DType, Per, int | None]) -> None:
    program.results += quantize(program, *request)
