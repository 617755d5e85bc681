"""Counts how often each pair of columns of a large table occurs together: an exact `x.T @ x`.

NumPy's integer product is exact and slow. Its float32 detour is quick, but needs a copy four times the
table's size, and rounds sums above 2^24. Fails if numgemm's counts are not exact.
"""

import argparse
import sys
import time
from collections.abc import Callable

import dask.array as da
import numpy as np
from threadpoolctl import threadpool_limits

import numgemm as ng

# NumPy's integer product is timed on this many rows, since the whole table would take minutes.
SAMPLE_ROWS = 1000


def make_table(rows: int, columns: int, dtype: str) -> np.ndarray:
    noise = np.random.default_rng(0).integers(-128, 128, (rows, columns), np.int8)
    # Columns go from rare to common.
    return noise > np.linspace(125, 0, columns, dtype=np.int8) if dtype == "bool" else noise


def exact_counts(table: np.ndarray) -> np.ndarray:
    """float64 holds every one of these sums exactly."""
    blocks = (block.astype(np.float64) for block in np.array_split(table, 16))
    return sum(block.T @ block for block in blocks)


def with_numgemm(x: np.ndarray | da.Array) -> np.ndarray | da.Array:
    # Without a type, a product of bools would be bool, as in NumPy.
    return ng.matmul(x.T, x, out_dtype="int64")


def through_float32(x: np.ndarray | da.Array) -> np.ndarray | da.Array:
    floats = x.astype(np.float32)
    return floats.T @ floats


def through_float32_on_dask(x: da.Array) -> np.ndarray:
    # Dask's threads would each start OpenBLAS's. numgemm holds itself to one thread a block.
    with threadpool_limits(1, "blas"):
        return through_float32(x).compute()


def timed(run: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    time.sleep(0.2)  # until the other library's threads stop spinning
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--columns", type=int, default=1000)
    parser.add_argument("--dtype", choices=["bool", "int8"], default="int8")
    options = parser.parse_args()
    table = make_table(options.rows, options.columns, options.dtype)
    lazy = da.from_array(table, chunks=(10_000, -1), name=False)
    expected = exact_counts(table)
    print(f"x.T @ x for {options.rows:,} x {options.columns:,} of {options.dtype}\n")

    sample = table[:SAMPLE_ROWS].astype(np.int64, order="F")  # the order that suits its loop best
    seconds = timed(lambda: sample.T @ sample)[1] * len(table) / len(sample)
    print(f"{'NumPy, int64':<22} {seconds:7.2f} s   estimated from {len(sample):,} rows")

    with_numgemm(table), with_numgemm(lazy).compute()  # the first calls compile
    exact = True
    for name, run in {
        "NumPy through float32": lambda: through_float32(table),
        "numgemm": lambda: with_numgemm(table),
        "Dask through float32": lambda: through_float32_on_dask(lazy),
        "numgemm on Dask": lambda: with_numgemm(lazy).compute(),
    }.items():
        counts, seconds = timed(run)
        wrong = np.count_nonzero(counts != expected)
        print(f"{name:<22} {seconds:7.2f} s   {f'{wrong:,} counts are wrong' if wrong else 'exact'}")
        exact &= not (wrong and name.startswith("numgemm"))
    if not exact:
        sys.exit("numgemm's counts are not exact")


if __name__ == "__main__":
    main()
