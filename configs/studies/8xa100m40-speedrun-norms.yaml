# The norm experiment on the speedrun's recipe, with three seeds and a rounding control.
base: 8xa100m40-speedrun
set: {train.keep_checkpoints: 1, train.keep_best: false}
seeds: [1, 2, 3]
noise: 0.0013  # as its authors report
baseline: pytorch-rmsnorm
control: true
arms:
  pytorch-rmsnorm: {model.norm_type: pytorch_rmsnorm}
  hand-rmsnorm: {model.norm_type: handrolled_rmsnorm}
  pytorch-layernorm: {model.norm_type: pytorch_layernorm}
  hand-layernorm: {model.norm_type: handrolled_layernorm}
  no-norm: {model.norm_type: no_norm}
