# GELU in plain tensor operations.
extends: 8xa100m40-base
model:
  feed_forward: handrolled_gelu
