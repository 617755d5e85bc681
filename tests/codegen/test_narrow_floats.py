"""Conversions of floats of 8 and 4 bits, at every value and every rounding boundary, against ml_dtypes."""

import numpy as np
import pytest

from tests.codegen.formulas import results
from tests.harness import tiers
from tests.oracle import dtypes

TARGETS = (*dtypes.FLOAT8S, dtypes.FLOAT4)


def every_value(name):
    return (
        np.arange(2 ** dtypes.bits(name)).astype(f"u{dtypes.dtype(name).itemsize}").view(dtypes.dtype(name))
    )


def converted(backend, x, name, *ops):
    terms = [lambda builder, load, op=op: builder.add(op, dtypes.dtype(name), load) for op in ops]
    return results(backend, terms, x, dtype=dtypes.dtype(name))


def assert_same(found, expected):
    """Any NaN will do, but zeros have signs."""
    with np.errstate(invalid="ignore"):
        found, expected = (x.astype(np.float32) for x in (found, expected))
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("name", [*TARGETS, dtypes.POWERS_OF_TWO, "float16"])
def test_every_value_widens_exactly(backend, name):
    x = np.tile(every_value(name), 5)[3:]
    assert_same(*converted(backend, x, "float32", "cast"), x)


@pytest.mark.parametrize("name", tiers(["float8_e4m3fn"], TARGETS, ["float16", "bfloat16"]))
def test_every_boundary_rounds_to_even(backend, name):
    # Every tie is a multiple of 2**12 in a float32's bits.
    ties = np.arange(2**20, dtype=np.uint32) << 12
    x = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    x = np.where(np.isnan(x), np.float32(0), x) if name == dtypes.FLOAT4 else x
    cast, stored = converted(backend, x, name, "cast", "store")
    limit = dtypes.largest(name) if name in TARGETS else np.inf
    with np.errstate(all="ignore"):
        assert_same(cast, x.astype(dtypes.dtype(name)))
        assert_same(stored, np.clip(x, -limit, limit).astype(dtypes.dtype(name)))


@pytest.mark.parametrize("name", tiers([], ["float8_e4m3fn"], TARGETS))
def test_float64_is_rounded_once(backend, name):
    values = np.unique(every_value(name).astype(np.float32)).astype(np.float64)
    values = values[np.isfinite(values)]
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), [-1e300, 1e300]])
    (stored,) = converted(backend, x, name, "store")
    np.testing.assert_array_equal(stored.astype(np.float32), [*values[:-1], *values[1:], *values[[0, -1]]])
