"""What several cases are built from: operands, checks and contenders."""
