"""The kernels that run on every GPU."""
