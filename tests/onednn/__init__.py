"""numgemm against the real oneDNN, leaving out the cases in which they differ on purpose."""
