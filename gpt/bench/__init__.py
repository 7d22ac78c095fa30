"""Time the training step. `compare.run_bench` is the way in."""
