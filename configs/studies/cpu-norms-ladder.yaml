# The norm study at three CPU sizes, with every arm's rate tuned at each.
base: quickstart
set:
  train.keep_checkpoints: 1
  train.keep_best: false
  data.validation.tokens: 16_384
  data.test: {start: 140_000, tokens: 65_536}
ladder:
  small: {model: {emb_dim: 64, n_layers: 2}, train: {tokens: 163_840, checkpoint_interval: 40}}
  medium: {model: {emb_dim: 96, n_layers: 3}, train: {tokens: 327_680, checkpoint_interval: 80}}
  large: {model: {emb_dim: 128, n_layers: 5}, train: {tokens: 655_360, checkpoint_interval: 160}}
grid: {train.learning_rate: [2e-3, 4e-3, 8e-3]}
grid_seeds: 1
grid_extensions: 4
seeds: {min: 3, max: 8}
baseline: layernorm
arms:
  layernorm: {model.norm_type: pytorch_layernorm}
  hand-layernorm: {model.norm_type: handrolled_layernorm}
  rmsnorm: {model.norm_type: pytorch_rmsnorm}
  no-norm: {model.norm_type: no_norm}
  dyt: {model.norm_type: dyt}
  derf: {model.norm_type: derf}
