"""The benchmark of the reference workloads: `python -m benchmarks --help`."""
