"""The pieces of attention: panels of rows meet blocks of keys, under a running softmax."""
