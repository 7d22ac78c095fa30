# The speedrun's recipe against the modern one on bytes, with and without its two later changes.
base: quickstart-speedrun
set:
  train.tokens: 307_200
  train.checkpoint_interval: 300
  data.validation.tokens: 4096
  data.test: {start: 140_000, tokens: 65_536}
seeds: [1, 2, 3, 4, 5]
baseline: speedrun
arms:
  speedrun: {}
  modern: {extends: quickstart-modern}
  value-residual: {model.attention.value_residual: true}
  shortcut: {model.block.shortcut: true}
  both: {model.attention.value_residual: true, model.block.shortcut: true}
