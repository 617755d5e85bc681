"""Intel GPUs, and Intel's OpenCL CPU device: numba-dpex compiles kernels to SPIR-V, and dpctl launches them."""
