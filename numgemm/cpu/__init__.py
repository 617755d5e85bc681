"""The CPU back end. docs/architecture.md has its map."""
