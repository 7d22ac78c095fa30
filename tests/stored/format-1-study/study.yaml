base: base.yaml
seeds: [1, 2]
baseline: a
arms: {a: {}, b: {model.norm_type: pytorch_rmsnorm}}
