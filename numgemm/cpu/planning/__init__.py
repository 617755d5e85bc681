"""Pure choices of routes, blocks and tasks, and the jobs that they become."""
