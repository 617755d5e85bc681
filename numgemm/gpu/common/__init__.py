"""What all GPU kernels are written against."""
