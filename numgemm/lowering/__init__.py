"""Turns a described call into a program of launches. It is pure: it sees no address or value."""
