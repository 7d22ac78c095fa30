# cpu-modern's settings, unchanged, on a second corpus. docs/modern-recipe.md says how to make it.
base: quickstart
set:
  train.checkpoint_interval: 900
  data.dataset: gcide
  data.validation.tokens: 4096
  data.test: {start: 140_000, tokens: 65_536}
seeds: [1, 2, 3, 4, 5]
baseline: reference
arms:
  reference: {train.tokens: 921_600, train.learning_rate: 4e-3}
  modern: {extends: quickstart-modern, train.tokens: 307_200}
