# The study cpu-speedrun, on GPT-2 tokens of the same text.
base: quickstart-speedrun
set:
  train.tokens: 102_400
  train.checkpoint_interval: 100
  data.dataset: builtin-gpt2
  data.tokenizer: gpt2
  data.validation.tokens: 1024
  data.test: {start: 10_000, tokens: 16_384}
seeds: [1, 2, 3]
baseline: speedrun
arms:
  speedrun: {}
  modern: {extends: quickstart-modern}
  value-residual: {model.attention.value_residual: true}
  shortcut: {model.block.shortcut: true}
  both: {model.attention.value_residual: true, model.block.shortcut: true}
