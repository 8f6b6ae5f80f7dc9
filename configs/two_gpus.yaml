# yaml-language-server: $schema=strategy.schema.json
#
# The top half of the image on one GPU and the bottom half on another.
version: 1
devices: ["cuda:0", "cuda:1"]  # parts take these in turn
regions:
  - axis: H
    ratio: [1, 1]    # for a GPU and the CPU, try devices ["cuda:0", cpu] and ratio [15, 1]
    halo: recompute  # each part computes the rows it shares, so neither waits for the other
