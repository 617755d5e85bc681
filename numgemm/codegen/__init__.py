"""A small language for writing kernels, and the per-element maths that every back end compiles.

Kernel code here is ordinary Python that runs once, at compile time. Arithmetic on a `Value` emits
LLVM IR for Numba to compile, so Python's own loops unroll and its own branches cost nothing. The
same function serves a CPU vector and a GPU scalar.
"""
