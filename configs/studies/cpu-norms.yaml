# The reference experiment at the quickstart's size, with DyT, Derf and both inits.
base: quickstart
set: {train.tokens: 409_600, data.validation.tokens: 16_384, train.checkpoint_interval: 400}
seeds: [1, 2, 3, 4, 5]
baseline: hand-layernorm
control: true
arms:
  hand-layernorm: {model.norm_type: handrolled_layernorm}
  pytorch-layernorm: {model.norm_type: pytorch_layernorm}
  hand-rmsnorm: {model.norm_type: handrolled_rmsnorm}
  pytorch-rmsnorm: {model.norm_type: pytorch_rmsnorm}
  dyt: {model.norm_type: dyt}
  derf: {model.norm_type: derf}
  no-norm: {model.norm_type: no_norm}
  gpt2-init-layernorm: {model.init: gpt2, model.norm_type: pytorch_layernorm}
  gpt2-init-rmsnorm: {model.init: gpt2, model.norm_type: pytorch_rmsnorm}
