"""The CPU back end. docs/cpu.md has its map."""
