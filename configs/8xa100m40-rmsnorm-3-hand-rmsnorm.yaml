# RMSNorm in plain tensor operations.
extends: 8xa100m40-base
model:
  norm_type: handrolled_rmsnorm
