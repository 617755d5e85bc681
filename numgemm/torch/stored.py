"""A layer's weight as plain tensors, for state dicts, pickles and exported programs.

Each tensor has a row for each output feature, and a stack has one more axis before that.
Every later release must read what this one writes.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from numgemm.api.functions import quantize
from numgemm.calls.call import Held, view
from numgemm.calls.placement import site_of
from numgemm.containers.packed import PackedMatrix
from numgemm.containers.quantized import Quantized
from numgemm.core.arrays import HostArray, restride
from numgemm.core.dtypes import BY_NAME, UINT8, DType, bits, parse, raw_type
from numgemm.core.strides import Shape, ceil_div

VERSION = 2  # which adds `matrices`. A single matrix is still written as version 1.
PARTS = ("values", "scale", "zero_point")

Parts = dict[str, torch.Tensor]


class Format(NamedTuple):
    """What the tensors stand for. Unless `is_quantized`, they are just the values."""

    type: str
    is_quantized: bool
    out_features: int
    in_features: int
    group_size: int | None
    matrices: int | None = None  # of a stack

    @property
    def shape(self) -> Shape:
        return (*(() if self.matrices is None else (self.matrices,)), self.out_features, self.in_features)

    def text(self) -> str:
        fields = {"version": VERSION, **self._asdict()}
        if self.matrices is None:
            del fields["matrices"]
            fields["version"] = 1
        return json.dumps(fields, separators=(",", ":"))

    def __str__(self) -> str:
        groups = "" if self.group_size is None else f" with group_size={self.group_size}"
        return f"{self.type} weights of shape {self.shape}{groups}"


@functools.cache
def read_format(text: str) -> Format:
    try:
        fields = json.loads(text)
        if (version := fields.pop("version")) in (1, VERSION):
            form = Format(**fields)
            if form.type not in BY_NAME or form.group_size is not None and form.group_size < 1:
                raise ValueError
            return form
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(f"its format is damaged: it reads {text[:80]!r}") from None
    raise ValueError(f"it has format version {version}, and this numgemm reads {VERSION}: upgrade numgemm")


def format_as_tensor(form: Format) -> torch.Tensor:
    return torch.tensor(list(form.text().encode()), dtype=torch.uint8, device="cpu")


def format_in_tensor(tensor: Any) -> Format:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.uint8 or tensor.is_meta:
        raise ValueError(f"its format must be a uint8 tensor with data, not {_describe(tensor)}")
    return read_format(bytes(tensor.flatten().tolist()).decode(errors="replace"))


@functools.cache
def quantized_types(name: str) -> dict[str, DType]:
    """The parts that `quantize` makes for this type, and the type of each."""
    sample = quantize(np.empty((1, 0), np.float32), name, per="column")
    return {part: array.dtype for part in PARTS if (array := getattr(sample, part)) is not None}


def layout(form: Format) -> dict[str, tuple[Shape, torch.dtype]]:
    """The shape and type of each tensor."""
    groups = 1 if form.group_size is None else ceil_div(form.in_features, form.group_size)
    types = quantized_types(form.type) if form.is_quantized else {"values": BY_NAME[form.type]}
    found: dict[str, tuple[Shape, torch.dtype]] = {}
    for part, dtype in types.items():
        width = form.in_features if part == "values" else groups
        width, dtype = (ceil_div(width, 2), UINT8) if bits(dtype) == 4 else (width, dtype)
        found[part] = (*form.shape[:-1], width), getattr(torch, dtype.name)
    return found


def to_parts(matrix: PackedMatrix, device: torch.device) -> Parts:
    b = matrix.unpack()
    arrays = {part: getattr(b, part) for part in PARTS} if isinstance(b, Quantized) else {"values": b}
    return {
        part: _to_tensor(_on_host(x).swapaxes(-1, -2)).to(device)
        for part, x in arrays.items()
        if x is not None
    }


def from_floats(form: Format, rows: torch.Tensor) -> PackedMatrix:
    if tuple(rows.shape) != form.shape:
        raise ValueError(f"a table of shape {tuple(rows.shape)} cannot give the {form} that are tied to it")
    b = rows.detach().mT
    if form.is_quantized:
        return PackedMatrix(quantize(b, form.type, per="column", group_size=form.group_size))
    return PackedMatrix(b.to(getattr(torch, form.type)))


def from_parts(form: Format, parts: Mapping[str, Any], device: torch.device) -> PackedMatrix:
    check_parts(form, parts)
    site = site_of(torch.empty(0, device=device))
    rows = site.upload(_from_tensor(parts["values"], BY_NAME[form.type], form.in_features))
    values = Held(site, restride(rows, _last_two_swapped(rows.shape), _last_two_swapped(rows.strides)))
    if not form.is_quantized:
        return PackedMatrix(values)
    terms = {
        part: _on_host(parts[part].detach()).swapaxes(-1, -2) for part in layout(form) if part != "values"
    }
    return PackedMatrix(Quantized(values, **terms, group_size=form.group_size))


def _last_two_swapped(axes: Shape) -> Shape:
    return (*axes[:-2], axes[-1], axes[-2])


def check_parts(form: Format, parts: Mapping[str, Any]) -> None:
    for part, (shape, dtype) in layout(form).items():
        found = parts.get(part)
        if not isinstance(found, torch.Tensor) or (found.shape, found.dtype) != (shape, dtype):
            raise ValueError(
                f"the {part} of {form} must be a {dtype} tensor of shape {shape}, not {_describe(found)}"
            )
        if found.is_meta:
            raise ValueError(f"the {part} of {form} is on the meta device, which holds no data")


def _describe(x: Any) -> str:
    return f"a {x.dtype} tensor of shape {tuple(x.shape)}" if isinstance(x, torch.Tensor) else repr(x)[:80]


def _on_host(value: Any) -> HostArray:
    site, array = view("weight", value)
    return site.download(array)


def _to_tensor(rows: HostArray) -> torch.Tensor:
    """4-bit values lie two to a byte along each row, the earlier in the low half."""
    raw, dtype = rows.view(raw_type(rows.dtype)), rows.dtype
    if bits(dtype) == 4:
        raw = np.pad(raw, [(0, 0)] * (raw.ndim - 1) + [(0, raw.shape[-1] % 2)])
        raw, dtype = raw[..., ::2] & 15 | raw[..., 1::2] << 4, UINT8
    tensor = torch.empty(raw.shape, dtype=getattr(torch, dtype.name), device="cpu")
    _on_host(tensor).view(raw.dtype)[...] = raw
    return tensor


def _from_tensor(tensor: torch.Tensor, dtype: DType, width: int) -> HostArray:
    rows = _on_host(tensor.detach())
    if bits(dtype) != 4:
        return rows
    pairs = np.stack([rows & 15, rows >> 4], axis=-1)
    return pairs.reshape(*rows.shape[:-1], 2 * rows.shape[-1])[..., :width].view(dtype)


def type_name(name: str, dtype: Any) -> str:
    return parse(name, dtype).name
