# Grouped-query attention: 12 heads share 4 heads of keys and values.
extends: 8xa100m40-base
model:
  n_kv_heads: 4
