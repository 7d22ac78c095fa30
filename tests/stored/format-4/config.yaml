# Every setting of this run, resolved by gptlab.
model:
  context_length: 8
  emb_dim: 8
  n_heads: 2
  n_kv_heads: null
  n_layers: 1
  vocab_size: 257
  drop_rate: 0.0
  qkv_bias: false
  bias: true
  tie_weights: false
  embedding: table
  block: standard
  attention: softmax
  head: linear
  norm_type: handrolled_layernorm
  norm_eps: 1.0e-05
  norm_placement: pre
  embedding_norm: false
  residual_precision: fp32
  qk_norm: false
  positions: learned
  rotary_base: 10000.0
  feed_forward: gelu
  logit_cap: null
  logit_cap_curve: tanh
  init: pytorch
  zero_init: false
data:
  dataset: cubes
  tokenizer: bytes
  shuffle: true
  max_epochs: 1
  validation:
    start: 0
    tokens: 2000
  test:
    start: 2000
    tokens: 1999
  test_sets: []
train:
  seed: 42
  init_from: null
  branch_from: null
  nudge: false
  tokens: 640
  batch_size: 4
  microbatch_size: 12
  optimizer: averaged
  learning_rate: 0.1
  embedding_learning_rate: null
  head_learning_rate: null
  muon_learning_rate: 0.02
  learning_rate_scale: 1.0
  muon_momentum: 0.95
  schedule: cosine
  decay_fraction: 0.4
  final_lr_fraction: 0.1
  warmup_fraction: 0.05
  warmup_steps: null
  adam_beta1: 0.9
  adam_beta2: 0.999
  weight_decay: 0.01
  weight_decay_on: all
  clipping_max_norm: 3.5
  divergence_patience: 30
  checkpoint_interval: 617
  probe_interval: 0
  keep_checkpoints: 3
  keep_best: true
  keep_steps: []
  device: cpu
  assumed_gpu: A100
  assumed_gpu_count: 8
  precision: fp32
  compile: auto
  loss_chunk: null
  deterministic: true
  collective_timeout: 600.0
wandb:
  project: null
  entity: null
  name: null
  group: null
  job_type: null
imports:
- code/parts.py
