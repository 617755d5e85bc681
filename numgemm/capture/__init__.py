"""Turns a function of arrays into a graph."""
