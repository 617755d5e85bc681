"""The pieces that compute."""
