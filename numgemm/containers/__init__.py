"""The objects that callers hold, and their pickles."""
