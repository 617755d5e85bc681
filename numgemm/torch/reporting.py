"""`report`, and the warning that most of a model was left: both count the weights in its products."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from numgemm.torch.choosing import reasons_to_leave
from numgemm.torch.layer import Layer
from numgemm.torch.weight import Weight

_NO_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_TABLES = re.compile("emb|pos|token|table|bias(?!.*weight)|A_log")  # as models name what they add or look up


class _Entry(NamedTuple):
    """One weight of one layer."""

    kind: str
    format: str
    why_left: str
    layer: int
    elements: int
    nbytes: int


def report(model: nn.Module) -> str:
    """A table of the layers with products' weights: each kind, its format and bytes, and why it was left."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    groups: dict[tuple[str, ...], list[_Entry]] = {}
    for entry in _entries(model):
        groups.setdefault(entry[:3], []).append(entry)
    table = [("kind", "layers", "format", "bytes", "left because")]
    for (kind, form, why), entries in sorted(
        groups.items(), key=lambda group: -sum(x.nbytes for x in group[1])
    ):
        table.append(
            (kind, str(len({x.layer for x in entries})), form, f"{sum(x.nbytes for x in entries):,}", why)
        )
    widths, sides = [max(map(len, column)) for column in zip(*table, strict=True)], "<><><"
    return "\n".join("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in table)


def warn_if_mostly_left(model: nn.Module) -> None:
    entries = list(_entries(model))
    left = [x for x in entries if x.why_left]
    if (share := sum(x.elements for x in left) / max(sum(x.elements for x in entries), 1)) > 0.5:
        largest = max(left, key=lambda x: x.elements)
        warnings.warn(
            f"{share:.0%} of the weights in this model's products stay as they were, such as those of "
            f"{largest.kind} ({largest.why_left}): see numgemm.torch.report(model)",
            stacklevel=4,
        )


def _entries(model: nn.Module) -> Iterator[_Entry]:
    reasons, seen = reasons_to_leave(model), set()
    for module in model.modules():
        kind = type(module).__name__
        for weight in module._weights.values() if isinstance(module, Layer) else ():
            matrices = [piece.contents.current() for piece in weight.pieces]
            nbytes = sum(matrix.nbytes for matrix in matrices if matrix is not None)
            yield _Entry(kind, _format_of(weight), "", id(module), math.prod(weight.form.shape), nbytes)
        for name, x in module.named_parameters(recurse=False):
            if id(x) not in seen and _is_in_product(module, name, x):
                seen.add(id(x))
                why = reasons.get(id(module), "numgemm has no such layer")
                yield _Entry(kind, str(x.dtype).removeprefix("torch."), why, id(module), x.numel(), x.nbytes)


def _is_in_product(module: nn.Module, name: str, x: Tensor) -> bool:
    """No module says so, but a product's weight has two long axes, and is neither a table nor a norm's."""
    if nn.parameter.is_lazy(x) or isinstance(module, (Layer, *_NO_PRODUCTS)) or _TABLES.search(name):
        return False
    is_known = isinstance(module, nn.Linear | nn.modules.conv._ConvNd)
    return x.dim() > 1 if is_known else sum(size > 1 for size in x.shape) > 1


def _format_of(weight: Weight) -> str:
    groups = f" in groups of {weight.form.group_size}" if weight.form.group_size else ""
    return (
        weight.form.type + groups + (f" with {weight.activations} activations" if weight.activations else "")
    )
