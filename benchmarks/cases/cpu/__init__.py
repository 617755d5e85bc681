"""The benchmarks that run on the CPU."""
