version: 1
devices: [cpu]
ops:
  Conv2D: {axis: COUT, ratio: [1, 1]}
nodes:
  "head": {axis: CIN, parts: 2}
regions:
  - {from: "stem.*", to: "up", tile: {H: 4}, halo: keep, barriers: recompute}
