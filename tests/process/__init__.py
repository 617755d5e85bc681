"""Tests that need a process of their own: start-up, threads, forks, caches and memory."""
