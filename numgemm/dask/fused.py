"""Fused functions on Dask arrays."""
