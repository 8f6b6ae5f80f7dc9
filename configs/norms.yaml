# yaml-language-server: $schema=strategy.schema.json
#
# Stream a model with GroupNorm, InstanceNorm or squeeze-excite in as little memory as it allows.
# `anfopt plan MODEL --max-memory SIZE -o plan.yaml` writes a file like this, tuned to one model.
version: 1
regions:
  - tile: {H: 32}
    # A norm needs all of its input before its first row of output. `recompute` makes that input
    # again instead of holding it. To hold some and so save time, list them: keep: ["mid.*"].
    barriers: recompute
