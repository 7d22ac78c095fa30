# A 29M-parameter model on GPT-2 tokens of built-in text, for a CPU.
model:
  context_length: 256
  emb_dim: 256
  n_heads: 4
  n_layers: 4
data:
  dataset: builtin-gpt2
train:
  tokens: 1_000_000
  batch_size: 8
  microbatch_size: 8
  checkpoint_interval: 100
