"""anfopt's own float32 kernels for the CPU, compiled when the package is built.

They read an operand in the pieces that it lies in, pad it as they go, and apply the addition and
the activation that follow, so a step needs no copy between its convolutions.
"""
