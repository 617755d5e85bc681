"""Elementary functions of scalars and vectors, with NumPy's answers for NaN, infinities and signed zeros.

A call to libm for each element would cost more than the product before it. Floats compute in their own
type, and no lane's result depends on its neighbours.
"""
