"""Whole programs in plain NumPy, for `fuse`, and their versions for its peers."""
