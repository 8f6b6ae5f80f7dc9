# yaml-language-server: $schema=strategy.schema.json
#
# Split each convolution on its own, by type. A type that the model lacks is fine, and a
# convolution too small to split stays whole, with the reason in the report.
version: 1
ops:
  Conv1D: {axis: W, parts: 2}                   # the length of a 1-D convolution is W
  Conv2D: {axis: H, parts: 2}
  Conv3D: {axis: D, parts: 2}
  DepthwiseConv2D: {axis: COUT, ratio: [1, 3]}  # a quarter of the channels, then the rest
  ConvTranspose1D: {axis: W, parts: 2}
  ConvTranspose2D: {tile: {H: 256, W: 1024}}    # output tiles of at most this size

# Names from `anfopt show MODEL` override types; an exact name overrides a glob.
# nodes:
#   "stem.conv": {axis: CIN, parts: 3}
#   "head.*": none
