"""The only copy of one product's weight, in one format and on one device. It is replaced to change either."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from numgemm.torch import stored
from numgemm.torch.arrangement import Arrangement
from numgemm.torch.contents import Contents
from numgemm.torch.handles import new_handle
from numgemm.torch.stored import Format, Parts

# PyTorch 2.11's exporter passes only constants to a function that it does not trace.
_by_label: weakref.WeakValueDictionary[str, PackedWeight] = weakref.WeakValueDictionary()


class PackedWeight:
    """`dtype` is the float type that it shows."""

    def __init__(self, contents: Contents, device: torch.device, dtype: torch.dtype) -> None:
        self.contents, self.dtype = contents, dtype
        self.form, self.form_text = contents.form, contents.form.text()
        self.handle = new_handle(contents, device, dtype)
        self.device = self.handle.device
        self._label = str(id(self))
        _by_label[self._label] = self

    @classmethod
    def of_floats(cls, rows: Tensor, quantized_to: str | None, group_size: int | None) -> PackedWeight:
        """`rows` is `(out_features, in_features)`, or a stack of such."""
        name = quantized_to or stored.type_name("weight", rows.dtype)
        form = Format(
            name, quantized_to is not None, rows.shape[-2], rows.shape[-1], group_size, *rows.shape[:-2]
        )
        return cls(
            Contents(form, None if rows.is_meta else stored.from_floats(form, rows)), rows.device, rows.dtype
        )

    @classmethod
    def of_parts(cls, form: Format, parts: Parts, device: torch.device, dtype: torch.dtype) -> PackedWeight:
        matrix = None if device.type == "meta" else stored.from_parts(form, parts, device)
        return cls(Contents(form, matrix), device, dtype)

    def parts(self, device: torch.device | None = None) -> Parts:
        """New tensors. A weight from the meta device gives zeros."""
        device = device or self.device
        if (matrix := self.contents.current()) is not None:
            return stored.to_parts(matrix, device)
        return {
            part: torch.zeros(shape, dtype=dtype, device=device)
            for part, (shape, dtype) in stored.layout(self.form).items()
        }

    def to(self, device: torch.device, dtype: torch.dtype) -> PackedWeight:
        """Quantised values and their scales stay as they are."""
        if (device, dtype) == (self.device, self.dtype):
            return self
        if not self.form.is_quantized:
            moved = self.of_floats(self.parts(device)["values"].to(dtype), None, None)
        elif device == self.device:
            moved = PackedWeight(self.contents, device, dtype)
        else:
            moved = self.of_parts(self.form, self.parts(torch.device("cpu")), device, dtype)
        moved.contents.tie = self.contents.tie
        return moved

    def loaded_with(self, new: PackedWeight, sources: Iterable[object]) -> PackedWeight:
        """Itself with the new values, where it can hold them, so that every graph of it follows."""
        if new.form == self.form:
            self.contents.overwrite(new.contents.current(), sources)
            return self
        return new.tied_as(self)

    def tied_as(self, other: PackedWeight) -> PackedWeight:
        return self._tied_to(*other._tie())

    def copy(self) -> PackedWeight:
        return PackedWeight(self.contents.copy(), self.device, self.dtype)

    def _tie(self) -> tuple[Any, ...]:
        tie, table = self.contents.tie, self.contents.table
        return () if tie is None or table is None else (table, *tie.arrangement)

    def _tied_to(self, table: nn.Parameter | None = None, *arrangement: Any) -> PackedWeight:
        if table is not None:
            self.contents.tie_to(table, Arrangement(*arrangement))
        return self

    def for_operators(self) -> list[Tensor]:
        if not torch.compiler._is_exporting_flag:  # to PyTorch 2.11's compiler, `is_exporting()` always holds
            return [self.handle]
        return [_exported_part(self._label, index) for index in range(_count_parts(self.form_text))]

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        return self.copy()._tied_to(*copy.deepcopy(self._tie(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Tensors, so that `torch.load`'s `map_location` moves it. PyTorch cannot unpickle 8-bit floats."""
        parts = {part: x.view(torch.uint8) if x.itemsize == 1 else x for part, x in self.parts().items()}
        return _reopen, (stored.format_as_tensor(self.form), parts, self.dtype, *self._tie())


@torch.compiler.assume_constant_result
def _count_parts(form: str) -> int:
    return len(stored.layout(stored.read_format(form)))


@torch.compiler.assume_constant_result
def _exported_part(label: str, index: int) -> Tensor:
    """A real tensor, made out of the exporter's sight. Every use in a program gets the same one."""
    weight, part = _by_label[label], stored.PARTS[index]
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        weight.contents.current()  # which forgets the parts of a table that has changed
        if (found := weight.contents.exported.get(part)) is None:
            found = weight.contents.exported[part] = weight.parts()[part]
    return found


def _reopen(described: Tensor, raw: Parts, dtype: torch.dtype, *tie: Any) -> PackedWeight:
    try:
        form = stored.format_in_tensor(described)
    except ValueError as error:
        error.add_note("torch.save's old format, without zip files, cannot hold an accelerated layer.")
        raise
    parts = {part: raw[part].view(kind) for part, (_, kind) in stored.layout(form).items()}
    return PackedWeight.of_parts(form, parts, parts["values"].device, dtype)._tied_to(*tie)


_reopen.__module__ = "numgemm.torch"
