"""The type table. Types go by name, since NumPy's own promotion changes between its versions."""

import ml_dtypes
import numpy as np

FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
FLOAT4, POWERS_OF_TWO = "float4_e2m1fn", "float8_e8m0fnu"
FLOATS = ("float16", "bfloat16", "float32", "float64", *FLOAT8S)
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
NIBBLES = ("int4", "uint4", FLOAT4)
STORABLE = ("bool", *INTEGERS, *FLOATS)
ALL = (*STORABLE, *NIBBLES)
EVERY_FLOAT = (*FLOATS, FLOAT4, POWERS_OF_TWO)
BEYOND_NUMPY = ("bfloat16", *FLOAT8S, POWERS_OF_TWO, *NIBBLES)


def dtype(name):
    return np.dtype(getattr(ml_dtypes, name) if name in BEYOND_NUMPY else name)


def name_of(type_like):
    return type_like if isinstance(type_like, str) else np.dtype(type_like).name


def bits(name):
    return 1 if name == "bool" else int(name.partition("_")[0].lstrip("abfilnotu"))


def is_signed(name):
    return name.startswith(("int", "float4", "float8"))


def limits(name):
    """The least and the greatest value of an integer type."""
    n = bits(name)
    return (-(2 ** (n - 1)), 2 ** (n - 1) - 1) if is_signed(name) else (0, 2**n - 1)


def largest(name):
    return float(ml_dtypes.finfo(dtype(name)).max) if name in EVERY_FLOAT else limits(name)[1]


def promote(x, y):
    """NumPy 2's promotion; TypeError for uint64 with a signed integer."""
    if {x, y} & {*FLOAT8S} and "bool" not in (x, y):
        other = y if x in FLOAT8S else x
        return "float32" if other in FLOAT8S else other if other in FLOATS else promote("float32", other)
    if x == y:
        return x
    narrow, wide = sorted((x, y), key=bits)
    if x in FLOATS and y in FLOATS:
        return "float32" if bits(wide) == 16 else wide
    if x in FLOATS or y in FLOATS:
        real, integer = (x, y) if x in FLOATS else (y, x)
        return real if bits(integer) <= 8 else promote(real, "float32" if bits(integer) == 16 else "float64")
    if narrow == "bool" or is_signed(x) == is_signed(y):
        return wide
    signed, unsigned = (x, y) if is_signed(x) else (y, x)
    if unsigned == "uint64":
        raise TypeError(f"no integer type holds both {x} and {y}")
    return f"int{max(bits(signed), 2 * bits(unsigned))}"


def promote_weak(name, scalar):
    """The type of an array of type `name` combined with a Python scalar."""
    if isinstance(scalar, float):
        return name if name in FLOATS else "float64"
    return "int64" if name == "bool" and not isinstance(scalar, bool) else name


def is_weight_only(a, b):
    return a in FLOATS and a != "float64" and b in ("int8", "uint8", *NIBBLES)


def float_result(a, b, accumulator):
    """The default type of a product that is summed in floats."""
    if {a, b} & {*FLOAT8S}:
        return promote(a, b) if a in FLOATS and b in FLOATS else accumulator
    return a if a == b in FLOATS or is_weight_only(a, b) else accumulator


def accumulator(a, b, k, a_shifted=False, b_shifted=False):
    """The type that K products are summed in. An operand with a zero point is `shifted`."""
    if is_weight_only(a, b):
        return "float32"
    if a in NIBBLES or b == FLOAT4 or (b in NIBBLES and bits(a) > 8):
        raise TypeError(f"4-bit types are weights for narrow floats and bytes only, not {a} x {b}")
    if a in FLOATS or b in FLOATS:
        return promote(promote(a, b), "float32")
    if bits(a) <= 8 and bits(b) <= 8:
        return "int32" if k * _reach(a, a_shifted) * _reach(b, b_shifted) < 2**31 else "int64"
    promoted = promote(a, b)
    return promoted.replace("16", "32")


def _reach(name, shifted):
    low, high = limits(name)
    return high - low if shifted else max(-low, high)
