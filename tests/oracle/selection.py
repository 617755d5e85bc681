"""top_k: which columns of a result come first."""

import numpy as np

from . import dtypes
from .bounds import Expected, to_float64


def _ranks(values, largest):
    """They rise as values get worse, and NumPy sorts NaN last."""
    if values.dtype.name in dtypes.FLOATS:
        with np.errstate(invalid="ignore"):
            return -to_float64(values) if largest else to_float64(values)
    return ~values if largest else values


def best_columns(scores, k, largest=True):
    return np.argsort(_ranks(scores, largest), axis=-1, kind="stable")[..., :k]


def check_best(product: Expected, k, largest, values, columns):
    """Holds them to what is known of the product. Where that is exact, only one answer passes."""
    assert columns.dtype == np.int64 and columns.shape == values.shape == (*product.shape[:-1], k)
    assert values.flags.c_contiguous and columns.flags.c_contiguous
    assert ((columns >= 0) & (columns < product.shape[-1])).all(), "a column is out of range"
    assert (np.diff(np.sort(columns)) > 0).all(), "a column is given twice"
    product.map(lambda x: np.take_along_axis(x, columns, -1)).check(values)
    ranks = _ranks(values, largest)
    assert (np.lexsort((columns, ranks)) == np.arange(k)).all(), "the order is wrong"

    # Even at its worst, a column that was left out may not beat the last one kept.
    worst, last = product.low if largest else product.high, values[..., -1:]
    if worst.dtype != last.dtype:
        last = to_float64(last)
    worst, last = _ranks(worst, largest), _ranks(last, largest)
    ties = (worst == last) | ((worst != worst) & (last != last))
    beats = (worst < last) | ((worst == worst) & (last != last))
    beats |= ties & (np.arange(product.shape[-1]) < columns[..., -1:])
    np.put_along_axis(beats, columns, False, -1)
    missed = np.argwhere(beats & ~np.asarray(product.free))
    assert not missed.size, f"{len(missed)} better elements were left out, the first at {missed[0]}"
