"""All that is particular to running on CUDA."""
