"""The full path of `quantize`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from numgemm.calls.call import Call, home_of, view
from numgemm.containers.quantized import Quantized, unchecked
from numgemm.core.dtypes import (
    FLOAT4,
    FLOAT8_E4M3,
    FLOAT8_E5M2,
    FLOAT32,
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
from numgemm.lowering.quantization import Per, quantize, scale_type

_TARGETS = (INT8, UINT8, INT4, UINT4, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT4)
_LEAST_SCALE, _MOST_SCALE = float(np.finfo(FLOAT32).smallest_normal), float(np.finfo(FLOAT32).max)


def gather(out: None, x: Any, dtype: Any, per: Per, group_size: Any, device: Any) -> Call:
    target = parse("dtype", dtype)
    if target not in _TARGETS:
        raise TypeError(f"dtype must be one of {', '.join(map(str, _TARGETS))}, not {target}")
    if not isinstance(per, str) or per not in ("tensor", "row", "column"):
        raise ValueError(f"per must be 'tensor', 'row' or 'column', not {per!r}")
    group_size = None if group_size is None else as_index("group_size", group_size[0], least=1)
    call = Call(home_of(x), device)
    require_use("x", (source := call.array("x", x)).dtype)
    is_wide = scale_type(source.dtype) != FLOAT32
    call.wrap = functools.partial(_with_narrowest_scales if is_wide else unchecked, group_size)
    return call.ask(_lower, (source, target, per, group_size))


def _with_narrowest_scales(group_size: int | None, values: Any, scale: Any, *zero_point: Any) -> Quantized:
    """Scales stay float64 only if float32 cannot hold one, or if a graph will find them later."""
    site, array = view("scale", scale)
    if site.is_capturing():
        return unchecked(group_size, values, scale, *zero_point)
    wide = site.download(array)
    # Groups are added up, so a small one loses nothing that counts beside the largest of its column.
    deciding = wide if group_size is None or not wide.size else np.fmax.reduce(wide)
    if not ((deciding < _LEAST_SCALE) | (deciding > _MOST_SCALE)).any():
        with np.errstate(under="ignore"):
            scale = site.export(site.upload(wide.astype(FLOAT32)))
    elif group_size is not None:
        raise ValueError(
            "x has a column of float64 values beyond the range of float32, in which groups are added up: "
            "rescale x, or leave out group_size"
        )
    return unchecked(group_size, values, scale, *zero_point)


def _lower(program: Program, request: tuple[Operand, DType, Per, int | None]) -> None:
    program.results += quantize(program, *request)
