"""The group sizes that a plan serves. Kernels depend on them, so a plan must know them when it is made."""

from __future__ import annotations

from typing import Any

from numgemm.calls.call import Held
from numgemm.containers.descriptors import RUNTIME, TensorDesc
from numgemm.core.strides import as_index, ceil_div


def groups_of(term: Any) -> Any:
    """The rows of one of b's terms, as the plan keeps it."""
    shape = term.shape if isinstance(term, TensorDesc) else term.array.shape if type(term) is Held else ()
    return shape[-2] if len(shape) > 1 else 1


def group_sizes(b: TensorDesc, scale: Any, given: Any) -> tuple[int | None, ...]:
    """The size that was given, or the usual ones for the rows of a described scale. None is no groups."""
    if given is not None:
        if len(b.shape) != 2:
            raise ValueError(f"group_size={given} needs a 2-D b, not one of shape {b.shape}")
        if scale is None:
            raise ValueError(f"group_size={given} needs a b_scale: pass b_scale=TensorDesc(...)")
        return (as_index("group_size", given, least=1),)
    k, groups = b.shape[0], groups_of(scale)
    if len(b.shape) != 2 or not isinstance(scale, TensorDesc) or groups in (0, 1):
        return (None,)
    if RUNTIME not in (k, groups) and k >= groups:
        usual = {k // groups, 1 << (ceil_div(k, groups) - 1).bit_length()}
        if sizes := sorted(size for size in usual if ceil_div(k, size) == groups):
            return tuple(sizes)
    raise ValueError(
        f"b_scale of shape {scale.shape} varies along K, in groups whose size does not follow from "
        f"b's shape {b.shape}: pass group_size"
    )


def check_group_size(size: int | None, served: tuple[int | None, ...]) -> None:
    if size not in served:
        remedy = f"make it with group_size={size}" if size else "pass a Quantized with its group_size"
        sizes = " and ".join(f"group_size={x}" for x in served)
        raise ValueError(f"b has group_size={size}, but the plan has kernels for {sizes}: {remedy}")
