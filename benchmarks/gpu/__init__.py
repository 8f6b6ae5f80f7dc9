"""`make gpu`: the tests, the rates and the benchmarks of a GPU, in one run from a checkout."""
