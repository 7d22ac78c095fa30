# What each switch of the modern recipe contributes: one is changed at a time.
base: quickstart-modern
set:
  train.tokens: 204_800
  data.validation.tokens: 4096
  data.test: {start: 140_000, tokens: 65_536}
seeds: [1, 2, 3]
baseline: modern
arms:
  modern: {}
  no-muon: {train.optimizer: adamw}
  no-rotary: {model.positions: learned}
  no-qk-norm: {model.qk_norm: false}
  no-swiglu: {model.feed_forward: gelu}
  no-zero-init: {model.zero_init: false}
  no-separate-rates: {train.embedding_learning_rate: null, train.head_learning_rate: null}
  no-hold: {train.schedule: cosine}
  with-biases: {model.bias: true}
  decay-on-all: {train.weight_decay_on: all}
  squared-relu: {model.feed_forward: squared_relu}
  logit-cap: {model.logit_cap: 15}
