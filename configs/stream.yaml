# yaml-language-server: $schema=strategy.schema.json
#
# Stream an image model in strips of rows, so that its large activations never exist whole.
version: 1
regions:
  # With no `from` and `to`, the region is all that can be split. To narrow it, add names or
  # globs from `anfopt show MODEL`, such as from: "layer1.*" and to: "layer2.*".
  - axis: H     # W for audio, D for volumes
    parts: 16   # more parts take less memory; leave this out and the planner picks
    halo: keep  # each strip hands its last rows to the next, so nothing is computed twice
