model: {context_length: 8, emb_dim: 8, n_heads: 2, n_layers: 1}
data: {dataset: cubes, tokenizer: bytes}
train: {tokens: 640, batch_size: 4, learning_rate: 0.01, device: cpu}
