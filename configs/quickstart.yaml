# A small byte-level model on built-in text: under a minute on two cores.
model:
  context_length: 64
  emb_dim: 128
  n_heads: 4
  n_layers: 4
data:
  dataset: builtin-bytes
  tokenizer: bytes
train:
  tokens: 512_000
  batch_size: 16
  microbatch_size: 16
  learning_rate: 4e-3
  checkpoint_interval: 250
