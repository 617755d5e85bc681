"""numgemm beside NumPy, PyTorch and oneDNN. Run ``python -m benchmarks --help``, or asv."""
