"""The GPU back ends: kernels that are written once, and a thin runtime each for CUDA and SYCL."""
