"""What the example programs share. Nothing here is run by itself."""
