"""Random operands, and checks of results against float64."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

# Largest error allowed, relative to the largest expected magnitude.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}
SAMPLED_PER_AXIS = 48
SAMPLED_MATRICES = 4


@functools.lru_cache(maxsize=6)
def random(shape: tuple[int, ...], dtype: str, seed: int = 0) -> np.ndarray:
    """Floats in [-1, 1), 8-bit integers over their whole range, or wider ones that cannot overflow."""
    generator = np.random.default_rng(seed)
    if dtype in ("int8", "uint8"):
        return generator.integers(0, 256, shape, np.uint8).view(dtype)
    if dtype.startswith("int"):
        return generator.integers(-1000, 1000, shape, dtype)
    if dtype != "float32":
        return random(shape, "float32", seed).astype(dtype)
    values = generator.random(shape, np.float32)
    values *= 2
    values -= 1
    return values


def blank(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An output in which an element that was never written shows."""
    return np.full(shape, np.iinfo(dtype).min if np.dtype(dtype).kind in "iu" else np.nan, dtype)


def agrees(result: np.ndarray, expected: np.ndarray, tolerance: float | None = None) -> bool:
    """Integers must be equal, unless an absolute tolerance is given."""
    if tolerance is None:
        tolerance = TOLERANCES.get(result.dtype.name, 0) * np.abs(expected).max()
    return bool(np.abs(result.astype(np.float64) - expected).max() <= tolerance)


def _spread(size: int, count: int) -> np.ndarray:
    return np.unique(np.linspace(0, size - 1, count).round().astype(int))


def product_check(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> Callable[[], bool]:
    """Checks a grid of elements that includes the edges, since a whole product in float64 takes seconds."""

    def is_right() -> bool:
        a3, b3, out3 = (x if x.ndim == 3 else x[None] for x in (a, b, out))
        rows, columns = (_spread(size, SAMPLED_PER_AXIS) for size in out3.shape[1:])
        matrices = _spread(len(out3), SAMPLED_MATRICES)
        expected = [a3[i][rows].astype(np.float64) @ b3[i][:, columns].astype(np.float64) for i in matrices]
        return not np.isnan(out).any() and agrees(out3[np.ix_(matrices, rows, columns)], np.array(expected))

    return is_right


def as_tensor(x: np.ndarray) -> Any:
    """A PyTorch tensor over the same memory."""
    import torch

    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)
