"""What a swapped layer holds in place of one parameter, and how that is saved and loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from numgemm.api.signatures import Activations
from numgemm.containers.packed import sum_columns
from numgemm.core.tensors import are_watched
from numgemm.torch import loans, operators, pretrained, stored
from numgemm.torch.arrangement import Arrangement
from numgemm.torch.options import Options, check_weight, checked_options
from numgemm.torch.packed_weight import PackedWeight
from numgemm.torch.stored import Parts


class Weight:
    """The activations that were asked for apply only while it is quantised."""

    def __init__(
        self, arrangement: Arrangement, pieces: list[PackedWeight], activations: Activations
    ) -> None:
        self.arrangement, self._asked_activations = arrangement, activations
        # Operators take these. The dict is only ever updated, so that its layer can hold it too.
        self.operands: dict[str, Any] = {"shape": arrangement.shape}
        self._hold(pieces)

    @classmethod
    def of(cls, original: Tensor, arrangement: Arrangement, options: Options) -> Weight:
        return cls(
            arrangement,
            _packed(original, arrangement, options.weights, options.group_size),
            options.activations,
        )

    @classmethod
    def of_stored(
        cls,
        parts: Parts,
        arrangement: Arrangement,
        activations: Activations,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Weight:
        """From a state dict's quantised tensors, by the names of their parts."""
        if "format" not in parts:
            raise ValueError("the state dict lacks its weight_format")
        form = stored.format_in_tensor(parts["format"])
        if form.shape != arrangement.rows_shape():
            raise ValueError(f"the state dict has {form}")
        checked_options(form.type, activations, form.group_size)
        stored.check_parts(form, parts)
        own = form._replace(out_features=form.out_features // arrangement.pieces)
        pieces = [
            PackedWeight.of_parts(
                own, {part: x.cut(parts[part]) for part in stored.layout(form)}, device, dtype
            )
            for x in arrangement.each_piece()
        ]
        return cls(arrangement, pieces, activations)

    def as_plain_data(self) -> tuple[Any, ...]:
        return tuple(self.arrangement), self.pieces, self._asked_activations

    @classmethod
    def of_plain_data(cls, arrangement: tuple[Any, ...], *rest: Any) -> Weight:
        return cls(Arrangement(*arrangement), *rest)

    def _hold(self, pieces: list[PackedWeight]) -> None:
        self.pieces, form = pieces, pieces[0].form
        self.form = form._replace(out_features=form.out_features * len(pieces))
        self.activations = self._asked_activations if form.is_quantized else None
        self.operands |= {
            "handle": pieces[0].handle,
            "form": pieces[0].form_text,
            "activations": self.activations,
        }
        # A first call would put the sums in the pool of Inductor's CUDA graphs, where nothing may stay.
        if self.activations == "uint8" and form.group_size is None and pieces[0].device.type == "cuda":
            for piece in pieces:
                sum_columns(piece.contents.current())  # type: ignore[arg-type]

    def dequantized(self) -> Tensor:
        """A new tensor of the original's shape."""
        rows = [operators.dequantize(x.for_operators(), x.form_text, x.dtype) for x in self.pieces]
        return self.arrangement.original(_joined(rows))

    def tie_to(self, table: nn.Parameter) -> None:
        for piece, arrangement in zip(self.pieces, self.arrangement.each_piece(), strict=True):
            piece.contents.tie_to(table, arrangement)

    def part_from_resized_table(self) -> None:
        """`transformers` resizes a table first, and then reads the tied layer to build a new one."""
        if (table := self.pieces[0].contents.table) is not None and table.shape != self.arrangement.shape:
            self._hold([PackedWeight(x.contents.untied(), x.device, x.dtype) for x in self.pieces])

    def assign(self, original: Tensor) -> None:
        form = self.form
        self._hold(self._packed_from(original, form.type if form.is_quantized else None, form.group_size))
        if isinstance(original, nn.Parameter):
            self.tie_to(original)

    def assign_copy_of(self, other: Weight) -> None:
        if (other.form, other.arrangement) == (self.form, self.arrangement):
            self._hold([piece.copy() for piece in other.pieces])  # since quantising it again would lose more
        else:
            self.assign(other.dequantized())

    def become_float(self, original: Tensor | None = None) -> None:
        """It parts from any table that it was tied to."""
        self._hold(self._packed_from(self.dequantized() if original is None else original, None, None))

    def quantize(self, options: Options) -> None:
        self._asked_activations = options.activations
        pieces = self._packed_from(self.dequantized(), options.weights, options.group_size)
        self._hold([new.tied_as(old) for new, old in zip(pieces, self.pieces, strict=True)])

    def _packed_from(
        self, original: Tensor, weights: str | None, group_size: int | None
    ) -> list[PackedWeight]:
        check_weight("weight", original)
        if original.shape != self.arrangement.shape:
            raise ValueError(
                f"weight must have the shape {self.arrangement.shape}, not {tuple(original.shape)}"
            )
        return _packed(original, self.arrangement, weights, group_size)

    def sample(self) -> Tensor:
        """An empty tensor of the original's rank, type and device."""
        first = self.pieces[0]
        return torch.empty((0,) * len(self.arrangement.shape), dtype=first.dtype, device=first.device)

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        """As `Module.to` would convert a parameter."""
        like = convert(self.sample())
        check_weight("the layer's weight", like)
        self._hold([piece.to(like.device, like.dtype) for piece in self.pieces])

    def lent(self) -> Parts:
        """The stored tensors, or the original's values as floats. It follows writes into them."""
        if self.form.is_quantized:
            each = [piece.parts() for piece in self.pieces]
            parts = {part: _joined([x[part] for x in each]) for part in each[0]}
        else:
            parts = {"values": self.dequantized()}
        if parts["values"].is_meta or not parts["values"].numel() or are_watched():
            return parts
        lent = loans.borrowed(parts)
        for piece, arrangement in zip(self.pieces, self.arrangement.each_piece(), strict=True):
            piece.contents.follow(parts, lent, arrangement)
        return lent

    def state(self, key: str) -> dict[str, Tensor]:
        if not self.form.is_quantized:
            return {key: self.lent()["values"]}
        parts = self.lent() | {"format": stored.format_as_tensor(self.form).to(self.pieces[0].device)}
        return {f"{key}_{part}": tensor for part, tensor in parts.items()}

    def load(self, state: dict[str, Any], key: str, assigns: bool, takes_floats: bool) -> list[str]:
        """Takes its own tensors out of `state`. Returns the keys that are missing."""
        keys = {"floats": key} | {part: f"{key}_{part}" for part in (*stored.PARTS, "format")}
        found = {part: state.pop(name) for part, name in keys.items() if name in state}
        if pretrained.is_stumbling_block(found.get("floats")):
            del found["floats"]
        if not found:
            for piece in self.pieces:
                piece.contents.follow_loaded_table()
            wanted = [*stored.layout(self.form), "format"] if self.form.is_quantized else ["floats"]
            return [keys[part] for part in wanted]
        pieces = self._loaded(found, assigns, takes_floats)
        if not assigns:
            pieces = [
                old.loaded_with(new, found.values()) for old, new in zip(self.pieces, pieces, strict=True)
            ]
        self._hold(pieces)
        return []

    def _loaded(self, found: dict[str, Any], takes_device: bool, takes_floats: bool) -> list[PackedWeight]:
        """In the format that was stored. To quantise floats here would hide a wrong file."""
        old = self.pieces[0]
        if old.device.type == "meta" and not takes_device:
            raise ValueError("the layer is on the meta device, so pass assign=True")
        if "floats" in found:
            if self.form.is_quantized and not takes_floats:
                raise ValueError("the state dict's weight is not quantised, so load it before accelerate")
            check_weight("weight", floats := found["floats"])
            return self._packed_from(floats if takes_device else floats.to(old.device, old.dtype), None, None)
        device = getattr(found.get("values"), "device", old.device) if takes_device else old.device
        return Weight.of_stored(found, self.arrangement, self._asked_activations, device, old.dtype).pieces


def _joined(rows: list[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def _packed(
    original: Tensor, arrangement: Arrangement, weights: str | None, group_size: int | None
) -> list[PackedWeight]:
    return [PackedWeight.of_floats(x.rows(original), weights, group_size) for x in arrangement.each_piece()]
