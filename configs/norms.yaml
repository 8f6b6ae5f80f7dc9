# yaml-language-server: $schema=strategy.schema.json
#
# Stream a model with GroupNorm, InstanceNorm or squeeze-excite holding no norm's input.
# `anfopt plan MODEL --max-memory SIZE -o plan.yaml` writes a file like this, tuned to one model.
version: 1
regions:
  - axis: H  # with no `parts` or `tile`, the planner sizes the strips of each sweep
    # A norm needs all of its input before its first row of output. `recompute` makes that input
    # again instead of holding it. To hold some and so save time, list them: keep: ["mid.*"].
    barriers: recompute
