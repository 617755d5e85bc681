"""The CPU back end. docs/code/cpu.md has its map."""
