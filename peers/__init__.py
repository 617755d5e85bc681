"""Ways into the libraries that both the tests and the benchmarks compare numgemm with."""
