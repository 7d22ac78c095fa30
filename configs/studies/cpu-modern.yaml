# The modern recipe on a third of the tokens, against the reference recipe at its best rate.
base: quickstart
set:
  train.checkpoint_interval: 900
  data.validation.tokens: 32_768
  data.test: {start: 140_000, tokens: 65_536}
seeds: [1, 2, 3, 4, 5]
baseline: reference
arms:
  reference: {train.tokens: 921_600, train.learning_rate: 4e-3}
  modern: {extends: quickstart-modern, train.tokens: 307_200}
