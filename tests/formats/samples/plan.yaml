# The plan for "source.anf" on cpu, with a budget of 16.0 KiB.
# Input "image": 1x2x40x6
# Predicted working memory: 9.3 KiB.
# Apply it with --strategy, and the same --device and --shape.
version: 1
regions:
- barriers: recompute
  keep: [max_pool2d, up]
  sweeps:
    add: {H: 10}
    max_pool2d: {H: 5}
    up: {H: 20}
    head: none
    softmax: {H: 5}
