# The reference experiment on one card of 24 GB, such as an RTX 3090, an RTX 4090 or an A10.
# It takes the same batches in several microbatches, so its loss compares with that of 8 A100s.
extends: 8xa100m40-rmsnorm-4-pytorch-rmsnorm
train:
  assumed_gpu: RTX 4090
  assumed_gpu_count: 1
  checkpoint_interval: 300  # a step is slow here, so a kill would cost more
