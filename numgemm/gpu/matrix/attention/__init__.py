"""Attention on matrix instructions."""
