# The modern recipe on a third of the reference's tokens. Untested at this size.
extends: 8xa100m40-base
model:
  norm_type: pytorch_rmsnorm
  positions: rotary
  qk_norm: true
  feed_forward: swiglu
  bias: false
  zero_init: true
train:
  tokens: 1_086_730_240
  optimizer: muon
  embedding_learning_rate: 0.1
  head_learning_rate: 4e-3  # three times AdamW's rate, as in quickstart-modern
  weight_decay_on: matrices
  schedule: warmup_hold_decay
