"""Intel's GPUs and CPU device: llvmlite or numba-dpex compiles kernels to SPIR-V, and dpctl launches them."""
