"""Products on the tensor cores of NVIDIA's Hopper GPUs. `docs/code/hopper.md` explains the routes."""
