"""Holds a GPU to an earlier generation's kernels and limits, so that one GPU can test them all."""

from __future__ import annotations

import os
import re

from numgemm.gpu.cuda.toolchain.compiler import Capability

VARIABLE = "NUMGEMM_CUDA_CAPABILITY"

# The most shared memory that a block may have.
SHARED_BYTES = {
    capability: kilobytes * 1024
    for capability, kilobytes in {
        (7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 7): 163, (8, 9): 99, (9, 0): 227,
        (10, 0): 227, (10, 3): 227, (11, 0): 227, (12, 0): 99, (12, 1): 99,
    }.items()
}  # fmt: skip

# These cards have the chips TU116 and TU117. They run Turing's matrix instructions, but on ordinary units.
_WITHOUT_TENSOR_CORES = re.compile(r"\b(GTX 16\d\d|MX[45]50|T(400|500|550|600|1000|1200|2000)|CMP 30HX)\b")


def has_tensor_cores(name: str, capability: Capability) -> bool:
    """The driver has no attribute for it."""
    return capability != (7, 5) or not _WITHOUT_TENSOR_CORES.search(name)


def held_capability(own: Capability) -> Capability:
    """The capability whose kernels a GPU runs."""
    choices = {"{}.{}".format(*x): x for x in (*SHARED_BYTES, own) if x <= own}
    name = os.environ.get(VARIABLE)
    if name and name not in choices:
        raise ValueError(
            f"{VARIABLE} must be this GPU's compute capability or an earlier one "
            f"({', '.join(choices)}), not {name!r}"
        )
    return choices[name] if name else own
