"""All that is particular to running on the CPU."""
