"""`top_k` on matrix instructions, while the scores are in registers."""
