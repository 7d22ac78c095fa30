"""Train a model. `run.train` is the way in, and `loop.run_steps` is the loop."""
