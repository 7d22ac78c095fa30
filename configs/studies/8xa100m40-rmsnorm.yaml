# The reference experiment, with seeds enough to confirm or rule out its gap of 0.024.
base: 8xa100m40-base
set: {train.keep_checkpoints: 1, train.keep_best: false}
seeds: {min: 4, max: 20}
noise: 0.019
margin: 0.024  # so that `equivalent` rules the gap out
baseline: pytorch-layernorm
arms:  # each is one change from the baseline
  pytorch-layernorm: {model.norm_type: pytorch_layernorm}
  hand-layernorm: {model.norm_type: handrolled_layernorm}
  pytorch-rmsnorm: {model.norm_type: pytorch_rmsnorm}
  no-norm: {model.norm_type: no_norm}
