"""Products on matrix instructions, which a runtime describes in a table."""
