"""NVIDIA GPUs: NVVM and nvJitLink compile kernels to cubins, and the driver launches them."""
