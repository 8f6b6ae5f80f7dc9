"""Whether a result gives the same answer as its source.

A `Source` is run on inputs, which gives a `Reference`, and that judges what a result gives for
them. `optimize`, `verify`, `bench` and `--tune` all go this way.
"""
