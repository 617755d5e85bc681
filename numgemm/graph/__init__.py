"""A whole function as nodes with symbolic sizes, views and writes, and the passes that group them."""
