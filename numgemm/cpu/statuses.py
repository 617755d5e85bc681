"""The back end's answers to a compiled caller. With `RAISED`, Python's error is set."""

DONE, RAISED, TOO_DEEP, NO_MEMORY = range(4)
