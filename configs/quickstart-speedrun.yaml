# The quickstart's size and data, with the speedrun's recipe.
extends: 8xa100m40-speedrun
model:
  context_length: 64
  emb_dim: 128
  n_heads: 4
  n_layers: 4
  attention.scale: 0.24  # as far above 1/√(a head's width) as at full size
data:
  dataset: builtin-bytes
  tokenizer: bytes
  shuffle: true
  validation: null
  test: null
train:
  tokens: 512_000
  batch_size: 16
  microbatch_size: 16
  checkpoint_interval: 250
  device: auto
