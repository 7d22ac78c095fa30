# The quickstart's size and data, with the modern recipe.
extends: quickstart
model:
  norm_type: pytorch_rmsnorm
  positions: rotary
  qk_norm: true
  feed_forward: swiglu
  bias: false
  zero_init: true
train:
  optimizer: muon
  embedding_learning_rate: 0.1
  head_learning_rate: 0.012
  weight_decay_on: matrices
  schedule: warmup_hold_decay
