"""The CPU back end: packed, cache-blocked kernels in vector IR, on Numba's threads."""
