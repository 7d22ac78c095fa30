# Embeddings and a head of rank 128.
extends: 8xa100m40-base
model:
  embedding: {name: low_rank, rank: 128}
  head: {name: low_rank, rank: 128}
