"""Each function's full path: it gathers the arguments, checks them and says what to compute."""
