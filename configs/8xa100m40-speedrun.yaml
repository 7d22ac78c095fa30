# The tuned baseline of modded-nanogpt's optimization track, on 1.7 billion tokens.
extends: 8xa100m40-base
model:
  n_heads: 6
  norm_type: pytorch_rmsnorm
  norm_eps: 1.1920929e-7  # PyTorch's default
  embedding_norm: true
  qk_norm: true
  attention: {name: softmax, scale: 0.12, qk_gain: false}
  positions: {name: rotary, fraction: 0.5}
  rotary_base: 1280.5791  # 1024^(32/31), so that the last of 32 pairs turns by 1/1024
  feed_forward: squared_relu
  qkv_bias: true
  head: {name: linear, bias: true}
  logit_cap: 15
  logit_cap_curve: algebraic
  init: {name: fan_in, variance: 0.33, zero_head: true}
  zero_init: true
  residual_precision: bf16
train:
  tokens: 1_703_936_000  # 3,250 steps
  batch_size: 512
  checkpoint_interval: 125
  schedule: warmup_hold_decay
  warmup_fraction: 0
  decay_fraction: 0.7
  final_lr_fraction: 0
  clipping_max_norm: null
  optimizer:
    name: muon
    decay: 0.05
    steps: 12
    coefficients: [2, -1.5, 0.5]
    eps: 1.9073486e-16  # 1e-10 for a loss that is summed over a step's 524,288 tokens
  muon_learning_rate: 0.025
  learning_rate: 0.015
  embedding_learning_rate: 0.7
  head_learning_rate: 0.004
  adam_beta1: 0.8
  adam_beta2: 0.95
  weight_decay: 0.001
