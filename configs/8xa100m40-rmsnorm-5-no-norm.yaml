# No normalisation. Expected to diverge, so it saves often.
extends: 8xa100m40-base
model:
  norm_type: no_norm
train:
  checkpoint_interval: 10
