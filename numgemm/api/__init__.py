"""The doors: what users call, and the path that repeats a call."""
