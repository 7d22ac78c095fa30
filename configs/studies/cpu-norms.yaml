# The reference experiment at the quickstart's size, with DyT, Derf and both inits.
base: quickstart
set: {train.tokens: 409_600, data.validation.tokens: 16_384, train.checkpoint_interval: 400}
seeds: [1, 2, 3, 4, 5]
baseline: hand-layernorm
control: true
grid_seeds: 1
arms:
  hand-layernorm: {model.norm_type: handrolled_layernorm}
  pytorch-layernorm: {model.norm_type: pytorch_layernorm}
  hand-rmsnorm: {model.norm_type: handrolled_rmsnorm}
  pytorch-rmsnorm: {model.norm_type: pytorch_rmsnorm}
  no-norm: {model.norm_type: no_norm}
  # The quickstart's rate may be too high for these, so each gets the better of two.
  dyt: {model.norm_type: dyt, train.learning_rate: &rates [1e-3, 4e-3]}
  derf: {model.norm_type: derf, train.learning_rate: *rates}
  gpt2-init-layernorm:
    {model.init: gpt2, model.norm_type: pytorch_layernorm, train.learning_rate: *rates}
  gpt2-init-rmsnorm:
    {model.init: gpt2, model.norm_type: pytorch_rmsnorm, train.learning_rate: *rates}
