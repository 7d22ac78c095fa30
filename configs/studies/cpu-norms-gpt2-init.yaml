# The same question from GPT-2's initial weights, and those against PyTorch's.
base: quickstart
set: {train.tokens: 409_600, data.validation.tokens: 16_384, model.init: gpt2}
seeds: [1, 2, 3, 4, 5]
baseline: hand-layernorm
arms:
  hand-layernorm: {model.norm_type: handrolled_layernorm}
  pytorch-layernorm: {model.norm_type: pytorch_layernorm}
  pytorch-rmsnorm: {model.norm_type: pytorch_rmsnorm}
  pytorch-init: {model.norm_type: handrolled_layernorm, model.init: pytorch}
