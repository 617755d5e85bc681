"""What the processor has, and how a piece is compiled for it."""
