"""How a job is written down, started from Python and shared among threads."""
