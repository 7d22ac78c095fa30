# The speedrun's baseline with a value residual and an embedding shortcut.
extends: 8xa100m40-speedrun
model:
  attention.value_residual: true
  block.shortcut: true
