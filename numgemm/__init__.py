"""Fast, exact, fused matrix products and elementwise operations on CPUs and GPUs."""
