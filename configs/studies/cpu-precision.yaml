# Does bf16, which `auto` takes on a CPU that has it, cost any loss? Both arms are tested in fp32.
base: quickstart
set:
  train.checkpoint_interval: 1000
  data.validation.tokens: 1024
ladder:
  reference: {train.tokens: 512_000}
  modern: {extends: quickstart-modern, train.tokens: 307_200}
  gpt2-tokens:
    model: {context_length: 512, emb_dim: 64, n_heads: 2, n_layers: 2}
    data: {dataset: builtin-gpt2, tokenizer: gpt2, test: {start: 10_000, tokens: 16_384}}
    train: {tokens: 153_600, batch_size: 2}
seeds: [1, 2, 3, 4, 5]
baseline: fp32
arms:
  fp32: {train.precision: fp32}
  bf16: {train.precision: auto}
