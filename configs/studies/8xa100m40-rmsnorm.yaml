# The reference experiment with five seeds and a rounding control, for 8 A100s.
base: 8xa100m40-base
set: {train.keep_checkpoints: 1, train.keep_best: false}
seeds: [42, 43, 44, 45, 46]
baseline: hand-layernorm
control: true
arms:
  hand-layernorm: {model.norm_type: handrolled_layernorm}
  pytorch-layernorm: {model.norm_type: pytorch_layernorm}
  hand-rmsnorm: {model.norm_type: handrolled_rmsnorm}
  pytorch-rmsnorm: {model.norm_type: pytorch_rmsnorm}
  no-norm: {model.norm_type: no_norm, train.checkpoint_interval: 10}
