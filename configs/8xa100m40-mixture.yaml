# A mixture of 6 experts, 2 of them active, on 20 tokens for each of its 446M parameters.
extends: 8xa100m40-base
model:
  norm_type: pytorch_layernorm
  feed_forward: {name: mixture, experts: 6, active: 2, balance: 0.005}
train:
  tokens: chinchilla
  microbatch_size: 12  # the balance loss is taken over a microbatch
