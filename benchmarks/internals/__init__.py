"""Cases that reach inside numgemm, so that they hold for this commit alone. asv leaves them out."""
