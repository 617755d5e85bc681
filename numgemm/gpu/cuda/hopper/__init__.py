"""Products on the tensor cores of NVIDIA's Hopper GPUs. `docs/hopper.md` explains the routes."""
