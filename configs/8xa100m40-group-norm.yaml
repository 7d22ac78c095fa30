# Each token's channels normalised in four groups.
extends: 8xa100m40-base
model:
  norm_type: {name: group_norm, groups: 4}
