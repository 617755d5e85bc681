"""Intel's GPUs and CPU device: numba-dpex compiles kernels to SPIR-V, and dpctl launches them."""
