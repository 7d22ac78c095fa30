# PyTorch's RMSNorm.
extends: 8xa100m40-base
model:
  norm_type: pytorch_rmsnorm
