"""What a program is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray
Arrays = tuple[np.ndarray, ...]


class Draw:
    """Seeded random arrays of one type."""

    def __init__(self, dtype: str) -> None:
        self.generator, self.dtype = np.random.default_rng(0), dtype

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        return self.generator.normal(0, scale, shape).astype(self.dtype)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Array:
        return self.generator.uniform(low, high, shape).astype(self.dtype)

    def weights(self, *shape: int) -> Array:
        return self.normal(*shape, scale=shape[-2] ** -0.5)


@dataclass(frozen=True)
class Program:
    function: Callable
    series: str
    dtype: str
    size: int
    # Gives the arguments for a size.
    arguments: Callable[[Draw, int], tuple]
    # A program that works in place returns nothing, and its results are this many first arguments.
    written: int = 0
    # JAX's version, where the source will not do. It returns what the program writes, and its `np` is JAX's.
    functional: Callable | None = None
    # Numba's version, where it refuses the source or, with `parallel=True`, gets it wrong.
    loops: Callable | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    def new_arguments(self) -> tuple:
        return self.arguments(Draw(self.dtype), self.size)


def fori(steps: int, step: Callable, *state: Any) -> tuple:
    """A time loop in JAX."""
    from jax import lax

    return lax.fori_loop(0, steps, lambda _, state: step(*state), state)
