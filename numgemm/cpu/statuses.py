"""The back end's answers to a compiled caller. Cached callers hold these numbers, so they never change."""

DONE, FAILED, TOO_DEEP = 0, 1, 2
