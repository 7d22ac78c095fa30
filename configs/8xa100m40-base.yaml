# The reference experiment's settings: GPT-2 small on FineWeb, for 8 A100s of 40 GB.
# The model and the optimizer are the defaults; `gptlab configs 8xa100m40-base` prints them.
data:
  dataset: gpjt/fineweb-gpt2-tokens
  shuffle: false
  validation: {start: 0, tokens: 1_000_000}
  test: {start: 50_000_000, tokens: 19_660_800}
train:
  # 20 per parameter of the LayerNorm model, for every arm, so that all share one schedule.
  tokens: 3_260_190_720
  device: cuda
  microbatch_size: auto
