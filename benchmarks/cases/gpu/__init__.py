"""The benchmarks that need a CUDA or SYCL device."""
