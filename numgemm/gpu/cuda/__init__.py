"""NVIDIA GPUs: numba-cuda compiles kernels to cubins, and the driver launches them."""
