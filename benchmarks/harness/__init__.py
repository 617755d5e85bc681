"""Finds the cases, times them beside their peers, and reports."""
